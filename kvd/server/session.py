"""What one client has in the daemon."""

import asyncio
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from kvd_client.errors import BadRequest
from kvd_client.layout import Namespace
from kvd_client.wire import Describe

from ..devices.mapping import Mapping
from ..devices.rectangles import Share
from ..identities import Engine
from . import limits


@dataclass(eq=False)
class Attachment:
    mapping: Mapping
    share: Share
    namespace: Namespace
    blocks: int
    engine: Engine
    quota: limits.Quota  # of its client's jobs
    jobs: int = 0
    is_replaced: bool = (
        False  # its engine has other weights now, and only finishes the copies under way
    )


@dataclass(eq=False)
class Session:
    lifeline: socket.socket
    pid: int
    routing_id: bytes = b""  # set by the greeting
    attachments: dict[int, Attachment] = field(default_factory=dict)
    device_holds: dict[str, Callable[[], None]] = field(
        default_factory=dict
    )  # for a sleeping engine
    changing: int = 0  # attachments being mapped or unmapped
    attaching: int = 0
    waiting: list[list[bytes]] = field(default_factory=list)  # requests sent behind an attach
    waiting_bytes: int = 0
    hits: limits.Quota = field(
        default_factory=lambda: limits.Quota("open hits", limits.HITS, "release some")
    )
    jobs: limits.Quota = field(
        default_factory=lambda: limits.Quota("queued jobs", limits.JOBS, "wait for some")
    )
    deadline: asyncio.TimerHandle | None = None  # for the greeting
    ending: bool = False
    description: Describe | None = None

    @property
    def can_queue(self) -> bool:
        """Whether a request waits behind an attach."""
        has_room = (
            len(self.waiting) < limits.JOBS and self.waiting_bytes < limits.BYTES_BEHIND_AN_ATTACH
        )
        return bool(self.attaching) and has_room

    def attachment(self, attachment_id: int) -> Attachment:
        if attachment := self.attachments.get(attachment_id):
            return attachment
        raise BadRequest("the memory is not attached; attach it again")
