import logging
import os
from typing import NoReturn


class StartError(Exception):
    """A command cannot go ahead. The message names the cause and the fix, and is shown without a traceback."""


def die(why: str, cause: BaseException | None = None) -> NoReturn:
    """Exits at once, from any thread. Clients see an unclean end, and a supervisor starts a new daemon."""
    logging.getLogger("kvd").critical(
        "%s; exiting so that the daemon can be restarted", why, exc_info=cause
    )
    os._exit(os.EX_SOFTWARE)
