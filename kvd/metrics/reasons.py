"""Why something did not happen. The values appear on the wire, in status and in metrics."""

from enum import StrEnum


class MissReason(StrEnum):
    """Why a hit is not longer."""

    ABSENT = "absent"
    PIN_LIMIT = "pin_limit"
    NO_ROOM = "no_room"
    DISK_TIMEOUT = "disk_timeout"
    PEER_TIMEOUT = "peer_timeout"
    PEER_BUSY = "peer_busy"
    PAUSED = "paused"
    TENANT_LIMIT = "tenant_limit"
    SHARED_SLOW = "shared_slow"
    SHARED_TIMEOUT = "shared_timeout"
    SHARED_UNAVAILABLE = "shared_unavailable"
    SHARED_DAMAGED = "shared_damaged"
    SHARED_TRUNCATED = "shared_truncated"
    SHARED_VANISHED = "shared_vanished"


class DropReason(StrEnum):
    """Why a store left blocks out."""

    NO_ROOM = "no_room"
    NO_PARENT = "no_parent"
    TOO_LARGE = "too_large"
    PAUSED = "paused"
    TENANT_LIMIT = "tenant_limit"
    PURGING = "purging"
    LATE = "late"


class TicketOutcome(StrEnum):
    """What became of a ticket on the prefill side."""

    ISSUED = "issued"
    REDEEMED = "redeemed"
    DECLINED = "declined"
    EXPIRED = "expired"
    NO_ROOM = "no_room"
    PAUSED = "paused"
    DRAINING = "draining"
    PURGING = "purging"


class HandoffOutcome(StrEnum):
    """What became of a ticket on the decode side."""

    LOCAL = "local"
    PULLED = "pulled"
    FAILED = "failed"
    NO_TICKET = "no_ticket"
    MALFORMED = "malformed"
    UNKNOWN_TICKET = "unknown_ticket"
    WRONG_PROMPT = "wrong_prompt"
    UNKNOWN_PEER = "unknown_peer"
    PEER_TIMEOUT = "peer_timeout"
    EVICTED = "evicted"
    NO_ROOM = "no_room"
    PAUSED = "paused"


class DiskFault(StrEnum):
    READ = "read"
    WRITE = "write"
    CHECKSUM = "checksum"
    TRUNCATED = "truncated"
    INDEX = "index"
    TIMEOUT = "timeout"


class SharedFault(StrEnum):
    READ = "read"
    WRITE = "write"
    TIMEOUT = "timeout"
    DAMAGED = "damaged"
    TRUNCATED = "truncated"


class SharedRemoval(StrEnum):
    """Why a daemon has deleted an object of the shared store."""

    EVICTED = "evicted"
    EXPIRED = "expired"
    PURGED = "purged"
    DAMAGED = "damaged"
    ABANDONED = "abandoned"
