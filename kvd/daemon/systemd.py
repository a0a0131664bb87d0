"""Reports the daemon's state to systemd, as sd_notify(3) describes.

Both functions do nothing unless systemd has asked for them through the environment.
"""

import asyncio
import logging
import os
import socket

from kvd.rpc import tasks

_PINGS_PER_TIMEOUT = 4

log = logging.getLogger(__name__)


def notify(message: str) -> None:
    """Send a message such as `READY=1`. A failure is only logged."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # This stands for a socket in the abstract namespace.
        address = "\0" + address.removeprefix("@")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(message.encode(), address)
    except OSError as error:
        log.warning("cannot tell systemd %r (%s); check NOTIFY_SOCKET", message, error)


async def feed_watchdog() -> None:
    """Ping systemd's watchdog until a task is lost, or return at once if there is none.

    This runs on the event loop, so the pings stop if the loop is stuck.
    """
    timeout = _watchdog_timeout()
    if not timeout:
        return
    while not tasks.lost:
        notify("WATCHDOG=1")
        await asyncio.sleep(timeout / _PINGS_PER_TIMEOUT)


def _watchdog_timeout() -> float | None:
    """Return the watchdog's timeout in seconds, or None if it does not watch this process."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    own_pid = str(os.getpid())
    watched_pid = os.environ.get("WATCHDOG_PID", own_pid)
    if not microseconds.isdecimal() or watched_pid != own_pid:
        return None
    return int(microseconds) / 1e6
