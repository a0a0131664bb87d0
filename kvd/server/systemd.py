"""What systemd is told, if it asks: see sd_notify(3)."""

import asyncio
import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(message: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as channel:
            channel.sendto(message.encode(), "\0" + path[1:] if path.startswith("@") else path)
    except OSError as error:
        log.warning("cannot tell systemd %r (%s); check NOTIFY_SOCKET", message, error)


async def feed_watchdog() -> None:
    """From the event loop, so that it starves when that is stuck."""
    microseconds, own = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    while (
        microseconds.isdecimal()
        and int(microseconds)
        and os.environ.get("WATCHDOG_PID", own) == own
    ):
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 4)
