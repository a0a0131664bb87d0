"""The two ways in which kvd gives up: before it has started, and while it runs."""

import logging
import os
from typing import NoReturn


class StartError(Exception):
    """A command cannot go ahead.

    The message names the cause and the fix, and is shown without a traceback.
    """


def die(why: str, cause: BaseException | None = None) -> NoReturn:
    """Log the reason and exit at once, from any thread.

    Clients see this as a crash, and the supervisor starts a new daemon.
    """
    logging.getLogger("kvd").critical(
        "%s; exiting so that the daemon can be restarted", why, exc_info=cause
    )
    os._exit(os.EX_SOFTWARE)
