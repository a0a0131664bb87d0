"""The daemon's state as plain data, for `kvd status` and /metrics."""

import os
from collections import Counter
from typing import Any

import numpy as np

from kvd_client.version import VERSION
from kvd_client.wire import NEWEST_VERSION, Describe

from ..cache.table import State
from ..cluster.member import Member
from ..cluster.tuning import rdma_devices
from ..devices.host import COPIER
from ..devices.pool import available_memory, lockable_memory
from ..node import Node
from .local import LocalServer

_MOST_NAMESPACES = 64
_FACTORS = (0.5, 1, 2, 4, 8)


def describe(node: Node, local: LocalServer, member: Member | None) -> dict[str, Any]:
    cache = node.cache
    attached = [
        (session, each) for session in local.sessions for each in session.attachments.values()
    ]
    entries: Counter[str] = Counter()
    for space in cache.spaces.values():
        entries[space.namespace.name] += len(space.entries)
    entries.update(
        dict.fromkeys((each.name for each in node.disk.catalog.places) if node.disk else (), 0)
    )
    return {
        "version": VERSION,
        "protocol": NEWEST_VERSION,
        "pid": os.getpid(),
        "boot": node.boot,
        "run_dir": str(node.settings.run_dir),
        "listen": str(member.address) if member else None,
        "copier": COPIER,
        "paused": node.paused,
        "cache_epoch": node.settings.cache_epoch,
        "pool": {
            "file": node.settings.pool_file and str(node.settings.pool_file),
            "capacity_bytes": cache.slabs.capacity,
            "used_bytes": cache.slabs.used,
            "pinned_bytes": cache.pinned_bytes,
            "entries": entries.total(),
            "unsealed": node.sealer.behind
            + (len(cache.unrecorded()) if node.settings.pool_file else 0),
            "unverified": int(
                np.count_nonzero(cache.table.suspect & (cache.table.state == State.READY))
            ),
            "quarantined_bytes": member.quarantined_bytes if member else 0,
            "evictions": cache.evictions,
        },
        "namespaces": [
            {"name": name, "entries": count}
            for name, count in entries.most_common(_MOST_NAMESPACES)
        ],
        "disk": node.disk and node.disk.describe(),
        "eviction": node.settings.eviction,
        "capacity_curve": [
            {
                "pool_bytes": int(factor * cache.slabs.capacity),
                "factor": factor,
                "hit_rate": round(rate, 4),
            }
            for factor, rate in zip(_FACTORS, cache.hit_rates(_FACTORS) or (), strict=False)
        ],
        "clients": len(local.sessions),
        "hits": len(local.hits),
        "jobs": sum(each.jobs for _, each in attached),
        "transfers": member.transfers if member else 0,
        "attachments": [
            {
                "pid": session.pid,
                "label": each.engine.label,
                "namespace": each.namespace.name,
                "group": each.namespace.group,
                "device": each.mapping.device,
                "copies": each.mapping.method,
                "blocks": each.blocks,
                "entry_bytes": each.namespace.entry_bytes,
            }
            for session, each in attached
        ],
        "engines": [
            _engine(session.pid, session.description)
            for session in local.sessions
            if session.description
        ],
        "cannot_share": node.identities.conflicts(),
        "tickets": node.tickets.pinning,
        "draining": node.draining,
        "limits": {
            "memory": available_memory(),
            "memlock": lockable_memory(),
            "rdma": rdma_devices(),
        },
        "gpus": local.attachments.cuda.describe() if local.attachments.cuda else [],
        **(member.describe() if member else {"peers": [], "directory": None}),
        **node.counters.snapshot(),
    }


def _engine(pid: int, description: Describe) -> dict[str, Any]:
    return {
        "pid": pid,
        "label": description.label,
        "namespace": description.namespace,
        "weights_version": description.weights_version,
        "shares": description.refusal is None,
        "reason": description.refusal or description.caveat,
    }
