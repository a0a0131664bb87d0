"""What happened to a request. A trace is only reported; no decision depends on it."""

import time
from dataclasses import dataclass, field
from enum import StrEnum


class Tier(StrEnum):
    """Where the daemon found the tokens of a load."""

    HOST = "host"
    DISK = "disk"
    PEER = "peer"
    SHARED = "shared"


class MissReason(StrEnum):
    """The shim's own reasons why a hit was not longer. The daemon's come in `Hit.reason`."""

    CHANGED_WEIGHTS = "changed_weights"
    CHEAPER_TO_COMPUTE = "cheaper_to_compute"
    HOLD_LIMIT = "hold_limit"
    LOAD_FAILED = "load_failed"
    NO_DAEMON = "no_daemon"
    OTHER_NODE = "other_node"
    SILENT_DAEMON = "silent_daemon"


class HandoffOutcome(StrEnum):
    """What became of a ticket that found its blocks. Any other has the reason for its miss."""

    LOADING = "loading"
    HIT = "hit"
    HOLD_LIMIT = "hold_limit"
    FAILED = "failed"


@dataclass
class RequestTrace:
    local_tokens: int = 0  # from the engine's own prefix cache
    loaded_tokens: dict[Tier, int] = field(default_factory=dict)
    peer: str | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    lookup_seconds: float = 0.0
    queue_seconds: float | None = None  # until its first admission, less its lookup
    load_seconds: float = 0.0
    miss: MissReason | str | None = None  # a plain string is a reason that the daemon gave
    handoff: HandoffOutcome | str | None = None

    def note_lookup(self, started_at: float, seconds: float) -> None:
        """A lookup may begin before the scheduler has the request."""
        self.arrived_at = min(self.arrived_at, started_at)
        self.lookup_seconds = seconds

    def note_admission(self) -> None:
        if self.queue_seconds is None:
            self.queue_seconds = max(0.0, time.monotonic() - self.arrived_at - self.lookup_seconds)

    def line(self, prompt_tokens: int) -> str:
        fields = [
            f"prompt={prompt_tokens}",
            f"local={self.local_tokens}",
            *(self._field(tier) for tier in (Tier.HOST, Tier.DISK, Tier.PEER)),
            f"from={self.peer or '-'}",
            f"lookup_ms={1000 * self.lookup_seconds:.1f}",
            f"load_ms={1000 * self.load_seconds:.1f}",
            f"miss={self.miss or '-'}",
            f"handoff={self.handoff or '-'}",
            f"queue_ms={1000 * (self.queue_seconds or 0):.1f}",
        ]
        if self.loaded_tokens.get(Tier.SHARED):  # Programs read the other fields by their place.
            fields.append(self._field(Tier.SHARED))
        return " ".join(fields)

    def _field(self, tier: Tier) -> str:
        return f"{tier}={self.loaded_tokens.get(tier, 0)}"
