"""What one client may ask of the daemon. Each is well above 64 workers with 1M-token prompts."""

from kvd_client.errors import Overloaded

CLIENTS = 512
OPERATORS = 16  # beyond those
SECONDS_FOR_HELLO = 60
ATTACHMENTS = 256  # of one client
UNREAD_REPLIES = 8192  # a client that leaves more is cut off
BYTES_BEHIND_AN_ATTACH = 64 << 20
HITS = 16384
JOBS = 4096
BLOCKS = 1 << 22  # in a client's hits, and again in its jobs
BLOCKS_IN_A_LOOKUP = 1 << 20  # in all of its groups
RECTANGLES = 1 << 22  # in one copy: its blocks, times the separate parts of a block


class Quota:
    def __init__(self, what: str, most: int, fix: str) -> None:
        self._what = what
        self._most = most
        self._fix = fix
        self._count = 0
        self._blocks = 0

    def require(self, blocks: int) -> None:
        if self._count >= self._most or self._blocks + blocks > BLOCKS:
            raise Overloaded(
                f"this client has {self._count} {self._what} of {self._blocks} blocks, "
                f"and the limits are {self._most} and {BLOCKS}; {self._fix}"
            )

    def take(self, blocks: int) -> None:
        self._count += 1
        self._blocks += blocks

    def give_back(self, blocks: int) -> None:
        self._count -= 1
        self._blocks -= blocks
