"""SIGHUP: reads the settings again, and applies those that can change under a running daemon."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvd_client.errors import KvdError

from ..cache.table import State
from ..cluster.member import Member
from ..cluster.secret import read_secrets
from ..errors import StartError
from ..node import Node
from ..poolfile.ledger import Ledger
from ..settings import OPTIONS, Settings
from . import logs, systemd
from .admin import Admin

_RELOADED = ("peer", "secret_file", "cache_epoch", "log_level")
log = logging.getLogger(__name__)


async def follow(
    asked: asyncio.Event,
    load: Callable[[], Settings],
    node: Node,
    member: Member | None,
    admin: Admin,
) -> None:
    while await asked.wait():
        asked.clear()
        systemd.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            await _reload(await asyncio.to_thread(load), node, member, admin)
        except StartError as error:
            log.error("not reloaded, and nothing has changed: %s", error)
        systemd.notify("READY=1")


async def _reload(new: Settings, node: Node, member: Member | None, admin: Admin) -> None:
    secrets = (
        await asyncio.to_thread(read_secrets, new.secret_file)
        if member and new.secret_file
        else None
    )
    if member and not secrets:
        raise StartError("a daemon with peers needs its secret_file")
    changed = [name for name in OPTIONS if getattr(new, name) != getattr(node.settings, name)]
    if new_epoch := "cache_epoch" in changed:
        try:
            await admin.purge_all()
        except KvdError as error:  # what is left in the disk's files is of the old epoch, and no start will read it
            log.warning("%s", error)
        _start_epoch(node, new.cache_epoch)
    node.settings = replace(node.settings, **{name: getattr(new, name) for name in _RELOADED})
    if member and secrets:
        member.reload(secrets, new_epoch=new_epoch)
    applied, left = (
        [name for name in changed if (name in _RELOADED) == wanted] for wanted in (True, False)
    )
    rest = f"; {', '.join(left)} can change only with a restart" if left else ""
    log.warning(
        "reloaded: %s%s", ", ".join(applied + ["the secret"] * bool(secrets)) or "nothing", rest
    )
    logs.set_level(new)


def _start_epoch(node: Node, epoch: str) -> None:
    """Within one turn of the event loop, so that nothing which came during the purge is left."""
    if node.disk:
        node.disk.forget(None)
    node.cache.drop(np.flatnonzero(node.cache.table.state > State.DROPPED))
    for witness in node.cache.witnesses:
        if isinstance(witness, Ledger):
            witness.start_epoch(epoch)
    node.announce()
