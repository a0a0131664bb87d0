"""A ticket names the blocks that a prefill hands over to a decoder.

It is text, so that it passes through any router. It has its holder's boot id and 128 secret bits.
"""

import re

SECRET_BYTES = 16
_FORM = re.compile(rf"([0-9a-f]{{1,16}})-[0-9a-f]{{{2 * SECRET_BYTES}}}")


def make(boot: int, secret: bytes) -> str:
    return f"{boot:x}-{secret.hex()}"


def holder_of(ticket: object) -> int | None:
    """The boot id of the daemon that holds the blocks, or None if this is no ticket."""
    match = _FORM.fullmatch(ticket) if isinstance(ticket, str) else None
    return int(match[1], 16) if match else None
