"""What the scheduler half knows of one request."""

from dataclasses import dataclass, field
from typing import Any

from ..futures import Future
from ..wire import Issued
from .sharing import Scope


@dataclass(frozen=True)
class Handoff:
    """The first `tokens` of a prompt, whose partial last blocks go under the key `tail`."""

    tokens: int
    tail: bytes


@dataclass
class Prefill:
    handoff: Handoff
    ticket: str = ""
    issued: Future[Issued] | None = None
    extended: float = 0.0
    stored: bool = False
    attempt: int = 0  # a ticket that was withdrawn is not issued again


@dataclass
class Decode:
    """Only this has a remote field: the ticket names the daemon that holds the blocks."""

    handoff: Handoff | None  # None if the request cannot use one
    ticket: str  # "" if the caller's was missing or malformed
    presented: bool = False


@dataclass
class Story:
    """For the request's line in the log."""

    local: int = 0
    loaded: dict[str, int] = field(default_factory=dict)  # tokens by source
    peer: str = ""
    lookup_seconds: float = 0.0
    load_seconds: float = 0.0
    miss: str = ""
    handoff: str = ""

    def line(self, prompt_tokens: int) -> str:
        loaded = " ".join(
            f"{source}={self.loaded.get(source, 0)}" for source in ("host", "disk", "peer")
        )
        return (
            f"prompt={prompt_tokens} local={self.local} {loaded} "
            f"from={self.peer or '-'} lookup_ms={1000 * self.lookup_seconds:.1f} "
            f"load_ms={1000 * self.load_seconds:.1f} miss={self.miss or '-'} handoff={self.handoff or '-'}"
        )


@dataclass
class Followed:
    request: Any
    stored_blocks: list[int]  # by group: the daemon has these, or has been sent them
    prefill: Prefill | None = None
    decode: Decode | None = None  # until the ticket has been used
    is_cacheable: bool = True
    scope: Scope | None = None  # of its KV; None if it has none that kvd can name
    local_tokens: int = 0
    offered_tokens: int = 0
    computing: bool = False  # until then vLLM counts blocks as computed that are only being loaded
    behind_job: int = 0
    load_started: float = 0.0
    may_load: bool = True  # not after a failed load, which vLLM would ask for again without end
    story: Story = field(default_factory=Story)
