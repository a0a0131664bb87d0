"""`kvd status`."""

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from kvd_client import Client

from ..units import format_size

TIMEOUT = 5.0


def show(run_dir: Path, *, as_json: bool) -> None:
    with Client(run_dir, timeout=TIMEOUT, operator=True) as client:
        status = client.status()
    print(json.dumps(status, indent=2) if as_json else render(status, rows(status)))


def render(status: dict[str, Any], lines: Iterable[tuple[str, str]]) -> str:
    title = f"kvd {status['version']}, pid {status['pid']}, up {timedelta(seconds=int(status['uptime']))}"
    return "\n".join([title, *(f"  {name:<12}{value}" for name, value in lines)])


def shares(parts: dict[str, float], whole: float) -> str:
    return (
        ", ".join(f"{count / whole:.1%} {name}" for name, count in parts.items() if count) or "none"
    )


def _engine_line(engine: dict[str, Any]) -> str:
    sharing = (
        f"shares in namespace {engine['namespace'][:16]}" if engine["shares"] else "does not share"
    )
    line = f"{engine['label']}, pid {engine['pid']}, weights version {engine['weights_version']!r}, {sharing}"
    return f"{line}: {engine['reason']}" if engine["reason"] else line


def rows(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    pool, counters = status["pool"], status["counters"]
    if status["paused"]:
        yield "PAUSED", "nothing is loaded or stored until `kvd resume`"
    yield "run dir", status["run_dir"]
    yield "http", status["http"] or "off"
    yield "listen", status["listen"] or "off"
    yield (
        "copies",
        "native (C extension)"
        if status["copier"] == "native"
        else "numpy (no C extension; slower)",
    )
    used, capacity, pinned = (
        format_size(pool[f"{key}_bytes"]) for key in ("used", "capacity", "pinned")
    )
    yield (
        "pool",
        f"{used} of {capacity} in {pool['entries']} entries, {pinned} pinned, {pool['evictions']} evicted",
    )
    if pool["file"]:
        yield (
            "pool file",
            f"{pool['file']}: {pool['unsealed']} entries unsealed, {pool['unverified']} not yet verified",
        )
    if disk := status["disk"]:
        sizes = f"{format_size(disk['used_bytes'])} of {format_size(disk['capacity_bytes'])}"
        yield (
            "disk",
            f"{disk['dir']}: {sizes} in {disk['entries']} entries, {disk['queued']} queued",
        )
    if curve := status["capacity_curve"]:
        yield (
            "would hit",
            ", ".join(
                f"{each['hit_rate']:.0%} with {format_size(each['pool_bytes'])}" for each in curve
            ),
        )
    yield "epoch", status["cache_epoch"]
    for each in status["namespaces"]:
        yield "namespace", f"{each['name']}: {each['entries']} entries"
    rate = sum(counters["hit_tokens"].values()) / max(1, counters["lookup_tokens"])
    yield (
        "lookups",
        f"{counters['lookups']}, which found {rate:.1%} of {counters['lookup_tokens']} tokens",
    )
    for model, its in status["models"].items():
        if its["lookup_tokens"]:
            yield "hits", f"{model}: {shares(its['hit_tokens'], its['lookup_tokens'])}"
    yield (
        "moved",
        ", ".join(
            f"{path} {format_size(count)}" for path, count in counters["copied_bytes"].items()
        ),
    )
    damage = {
        "checksum": counters["checksum_failures"],
        "damaged in the pool file": counters["damaged_entries"],
    }
    troubles = {
        "missed": (counters["missed_tokens"], " tokens"),
        "dropped": (counters["dropped_blocks"], " blocks"),
        "tickets": (counters["tickets"], ""),
        "hand-offs": (counters["handoffs"], ""),
        "disk errors": (counters["disk_errors"], ""),
        "refused": (counters["refusals"], ""),
        "failed": (counters["failed_transfers"] | damage, ""),
    }
    for name, (counts, unit) in troubles.items():
        if any(counts.values()):
            yield (
                name,
                ", ".join(f"{count}{unit} ({reason})" for reason, count in counts.items() if count),
            )
    for each in status["attachments"]:
        size = format_size(each["entry_bytes"])
        where = (
            f"on {each['device']}, copied by {each['copies']}, namespace {each['namespace'][:16]}"
        )
        yield (
            "attached",
            f"{each['label']}, pid {each['pid']}: {each['blocks']} blocks, entries of {size}, {where}",
        )
    for each in status.get("engines", ()):  # an older daemon has none
        yield "engine" if each["shares"] else "WARNING", _engine_line(each)
    for line in status["cannot_share"]:
        yield "WARNING", line
    for each in status["events"]:
        yield (
            "events",
            f"{each['model'] or 'the first model to come'} on {each['endpoint']}, topic {each['topic']!r}",
        )
    for gpu in status["gpus"]:
        yield (
            "gpu",
            f"{gpu['uuid']}: the daemon's context takes about {format_size(gpu['context_bytes'])}",
        )
    for peer in status["peers"]:
        transport = peer["transport"] and f" over {peer['transport']}"
        yield (
            "peer",
            f"{peer['address']} {peer['state']}{transport}{peer['detail'] and ': '}{peer['detail']}",
        )
    if each := status["directory"]:
        yield (
            "directory",
            f"{each['url']} {each['state']}: {each['detail'] or '{members} members'.format_map(each)}",
        )
