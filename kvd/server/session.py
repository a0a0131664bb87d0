"""What one client has in the daemon."""

import asyncio
import select
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from kvd.cluster.identities import Engine
from kvd.manager.copies import EngineMemory
from kvd.rpc.waiting import InFlight
from kvd_client.errors import BadRequest
from kvd_client.wire import Describe

from . import limits


@dataclass(eq=False)
class Attachment:
    memory: EngineMemory
    blocks: int
    engine: Engine
    jobs: InFlight = field(default_factory=InFlight)
    is_replaced: bool = False  # its engine has other weights now, and only ends its copies


class Session:
    def __init__(self, control: socket.socket, pid: int) -> None:
        self.control = control
        self._poller = select.poll()
        self._poller.register(control, select.POLLIN)
        self.pid = pid
        self.routing_id = b""  # set by the greeting
        self.greeting_deadline: asyncio.TimerHandle | None = None
        self.is_ending = False
        self.description: Describe | None = None

        self.attachments: dict[int, Attachment] = {}
        self.changing = InFlight()  # attachments that are being mapped or unmapped
        self.device_holds: dict[str, Callable[[], None]] = {}  # while its engine sleeps
        self.hits = limits.Quota("open hits", limits.HITS, "release some")
        self.jobs = limits.Quota("queued jobs", limits.JOBS, "wait for some")

        self.attaching = 0
        self._postponed: list[list[bytes]] = []  # requests that were sent behind an attach
        self._postponed_bytes = 0

    def has_control_input(self) -> bool:
        """This is asked before every request, and is much cheaper than a read that fails."""
        return bool(self._poller.poll(0))

    def attachment(self, attachment_id: int) -> Attachment:
        if attachment_id not in self.attachments:
            raise BadRequest("the memory is not attached; attach it again")
        return self.attachments[attachment_id]

    def postpone(self, frames: list[bytes]) -> bool:
        """Keep a request until the attach before it has ended. Return False if there is no room."""
        if len(self._postponed) >= limits.JOBS:
            return False
        if self._postponed_bytes >= limits.BYTES_BEHIND_AN_ATTACH:
            return False
        self._postponed.append(frames)
        self._postponed_bytes += sum(map(len, frames))
        return True

    def take_postponed(self) -> list[list[bytes]]:
        postponed = self._postponed
        self._postponed = []
        self._postponed_bytes = 0
        return postponed
