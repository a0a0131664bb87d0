"""Keeps file descriptors in reserve.

The libraries under the daemon cannot cope without them: ZMQ aborts the process when it cannot
accept a local connection, and UCX closes its port. They accept on threads of their own, so all
that the daemon can do is to refuse newcomers well before the limit.
"""

import os
import resource

from kvd_client.errors import Overloaded

_LARGEST_RESERVE = 1024


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def reserve() -> int:
    return min(_LARGEST_RESERVE, limit() // 4)


def spare() -> int:
    try:
        return limit() - len(os.listdir("/proc/self/fd"))
    except OSError:  # listing them takes one too
        return 0


def low_mark() -> int:
    """With fewer than this to spare, only the clients that are connected are served."""
    return reserve() // 2


def are_low() -> bool:
    return spare() < low_mark()


def require_spare(least: int) -> None:
    if spare() < least:
        raise Overloaded(
            f"the daemon is close to its limit of {limit()} file descriptors; "
            "raise its `ulimit -n`, or close some clients"
        )
