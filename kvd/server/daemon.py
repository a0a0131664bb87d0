"""Starts the parts in order, and stops them in reverse."""

import asyncio
import ctypes
import gc
import logging
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any

import numpy as np
import uvloop

from kvd_client.version import VERSION

from ..cache.core import Cache
from ..cluster.member import Member
from ..cluster.secret import read_secrets
from ..counters import Counters
from ..devices.host import COPIER
from ..devices.pool import Pool
from ..disk.tier import Disk
from ..errors import die
from ..events.announcer import Announcer
from ..events.publisher import Publisher
from ..node import Node
from ..poolfile.restore import restore
from ..settings import Settings
from ..units import format_size
from . import logs, metrics, reload, rundir, systemd
from .http import Http
from .local import LocalServer
from .status import describe

# A thread that comes back from a copy waits this long for the GIL while another runs Python.
_SWITCH_INTERVAL = 0.0005
# Left to itself, glibc puts arrays of up to 32 MiB on the heap, where those that the index outgrows stay as holes.
_MALLOC_OPTIONS = {-3: 1 << 20, -1: 8 << 20}  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
log = logging.getLogger(__name__)


def serve(settings: Settings, load_again: Callable[[], Settings]) -> None:
    logs.start(settings)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    with suppress(AttributeError):  # another C library
        for option in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(*option)
    threading.excepthook = lambda crash: die(
        f"{crash.thread} failed", crash.exc_value
    )  # its jobs would hang
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # each client takes three descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with rundir.claim(settings.run_dir):
        uvloop.run(_run(settings, load_again))
    log.info("stopped")


async def _run(settings: Settings, load_again: Callable[[], Settings]) -> None:
    stop, hangup, started = asyncio.Event(), asyncio.Event(), time.monotonic()
    for number, event in {signal.SIGTERM: stop, signal.SIGINT: stop, signal.SIGHUP: hangup}.items():
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    async with AsyncExitStack() as running:
        running.callback(asyncio.create_task(systemd.feed_watchdog()).cancel)
        http = Http()
        running.push_async_callback(http.close)
        if settings.http:
            await http.listen(settings.http)
        counters = Counters()
        node = Node(settings, *await asyncio.to_thread(_open_pool, settings, counters), counters)
        running.push_async_callback(_save, node)
        if settings.disk_dir and settings.disk_size:
            disk = Disk(node, settings.disk_dir, settings.disk_size)
            await disk.open()
            node.disk = disk
        member = None
        if settings.listen and settings.secret_file:
            member = await Member.listen(node, settings.listen, read_secrets(settings.secret_file))
            running.push_async_callback(member.close)
        await asyncio.to_thread(node.pool.fault_in, stop.is_set)
        if stop.is_set():
            return
        if member:
            await member.join()

        announcer, publisher = Announcer(node), None
        if settings.events:
            publisher = Publisher(node, announcer)
            running.callback(publisher.close)
            publisher.start()

        def status() -> dict[str, Any]:
            uptime = round(time.monotonic() - started, 1)
            return describe(node, local, member) | {
                "http": http.address and str(http.address),
                "uptime": uptime,
                "events": publisher.describe() if publisher else [],
            }

        local = LocalServer(node, member, announcer, status)
        local.attachments.changed = publisher.follow_attached if publisher else None
        running.push_async_callback(local.close)
        http.metrics = metrics.registry(status)
        running.callback(
            asyncio.create_task(node.sealer.settle(np.flatnonzero(node.cache.table.suspect))).cancel
        )
        gc.freeze()  # or every full collection walks all that was imported
        if COPIER == "numpy":
            log.warning(
                "copying with numpy, which is slower; reinstall kvd with a C compiler present"
            )
        log.info(
            "kvd %s is ready in %s: a pool of %s, HTTP %s, peers %s",
            *(VERSION, settings.run_dir, format_size(settings.pool_size)),
            *(http.address or "off", member.address if member else "off"),
        )
        http.ready = True
        systemd.notify("READY=1")
        reloads = asyncio.create_task(reload.follow(hangup, load_again, node, member, local.admin))
        await stop.wait()
        reloads.cancel()
        systemd.notify("STOPPING=1")
        http.ready = False
        await _drain(node, local, stop)
        http.metrics = None


async def _drain(node: Node, local: LocalServer, stop: asyncio.Event) -> None:
    """Or a rollout would leave the decoders to compute every prompt that is on its way. A second signal ends it."""
    node.draining, node.grace_ends = True, time.monotonic() + node.settings.grace_time
    if node.counters.count("tickets", "issued"):
        log.info(
            "stopping: serving %d tickets for up to %g s",
            node.tickets.pinning,
            node.settings.grace_time,
        )
        stop.clear()
        ends = [asyncio.ensure_future(each) for each in (local.drain(), stop.wait())]
        await asyncio.wait(ends, timeout=node.settings.grace_time, return_when="FIRST_COMPLETED")
        for each in ends:
            each.cancel()


async def _save(node: Node) -> None:
    if node.settings.pool_file or node.disk:
        await node.sealer.catch_up()
    if node.settings.pool_file:
        unrecorded = node.cache.unrecorded()  # the file may have room for them by now
        node.cache.seal(unrecorded, node.cache.table.checksum[unrecorded])
    if node.disk:
        try:
            await asyncio.wait_for(node.disk.writer.flush(), node.grace_ends - time.monotonic())
        except TimeoutError:
            log.warning("stopping with %d entries not written to the disk", node.disk.writer.queued)


def _open_pool(settings: Settings, counters: Counters) -> tuple[Pool, Cache]:
    if settings.pool_file:
        return restore(
            settings.pool_file,
            settings.pool_size,
            settings.cache_epoch,
            counters,
            settings.eviction,
        )
    pool = Pool.anonymous(settings.pool_size)
    return pool, Cache(pool.chunks, settings.eviction)
