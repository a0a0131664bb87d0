"""The public client: attach memory, then store, look up and load blocks.

A `Client` outlives daemons. It has one `Connection` at a time. When that has ended, the next call
dials again and attaches every `Cache` to the new daemon. There is no background thread, so all of
this happens in `Client._connect`, which every request passes through.

What must stay true:

- A call that returns a future never waits for the daemon. Trouble with the daemon fails the future.
- Exported memory is closed only when the daemon has let go of it.
"""

import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Self

from . import wire
from .cache import Cache
from .caller import F
from .connection import Connection
from .errors import (
    AttachFailed,
    BadRequest,
    KvdError,
    Overloaded,
    Timeout,
    Unavailable,
    VersionMismatch,
)
from .exports import export
from .futures import Future, ignore
from .layout import Layout, Namespace, as_segments
from .operations import Operations
from .paths import default_run_dir

__all__ = ["Cache", "Client"]

_NO_DAEMON = (AttachFailed, Overloaded, Unavailable, VersionMismatch, Timeout)
_RETRY_AFTER_REFUSAL = 1.0  # seconds
_FIRST_VERSIONS = {
    wire.Finish: wire.FINISH_VERSION,
    wire.Loaded: wire.REPORT_VERSION,
    wire.Unretain: wire.CONTROL_VERSION,
}


class Client(Operations):
    """A connection to this node's daemon, for any number of threads.

    After a daemon restart the next request connects and attaches again. With `required=False` the
    constructor and `attach` do not mind a daemon that is absent or unfit; requests fail instead.
    `timeout` bounds the calls that block: the constructor, `attach`, `status` and `close`. An
    `operator` is let in beyond the daemon's limit on clients.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        timeout: float = 30.0,
        required: bool = True,
        operator: bool = False,
    ) -> None:
        self._operator = operator
        self._run_dir = None if run_dir is None else Path(os.path.expanduser(run_dir)).absolute()
        self._timeout = timeout
        self._tolerated = () if required else _NO_DAEMON
        self._lock = threading.RLock()
        self._closed = False
        self._connection: Connection | None = None
        self._dialled_at = 0.0
        self._attachment_ids = itertools.count(1)
        self._caches: list[Cache] = []
        self._description: wire.Describe | None = None
        self._described_to: Connection | None = None
        try:
            with suppress(*self._tolerated):
                self._connect().greeting.result(timeout)
        except KvdError:
            self.close()
            raise

    @property
    def run_dir(self) -> Path:
        return self._run_dir or default_run_dir().absolute()

    @property
    def boot(self) -> int | None:
        try:
            return self._connect().boot
        except KvdError:
            return None

    @property
    def wants_tokens(self) -> bool:
        """Whether the daemon last said that it has a use for the tokens of stored blocks."""
        return bool(self._connection and self._connection.wants_tokens)

    def speaks(self, version: int) -> bool:
        """Whether a daemon has answered, and knows this version of the protocol."""
        connection = self._connection
        return bool(connection and connection.boot and connection.version >= version)

    def attach(
        self,
        memory: object,
        layout: Layout | Sequence[Layout],
        namespace: str,
        *,
        group: int = 0,
        label: str = "",
        identity: Mapping[str, str] = {},
        wait: bool = True,
        replaces: str = "",
        pages_per_block: int = 1,
    ) -> Cache:
        """Lets the daemon copy to and from `memory`.

        The memory is a `SharedMemory`, a contiguous CUDA tensor or `VmmTensors`. Several layouts
        make one entry of several segments. `namespace` must change with everything that changes the
        bytes of a block; each `group` in it has entries of its own. `label` and `identity` are for
        people. Without `wait`, the outcome is in `Cache.attached`.

        A list has an allocation for each layer of each layout, all `SharedMemory` or all CUDA
        tensors. With a list, a block may consist of `pages_per_block` pages that lie anywhere. The
        layouts then describe pages, and copies take the id of each page.

        `replaces` is the namespace of this client's earlier weights. When that one has been
        detached and no other client has it, its entries are the first to be evicted.
        """
        layouts = as_segments(layout)
        if pages_per_block != 1 and not isinstance(memory, list):
            raise BadRequest("pages_per_block needs a list of allocations, one for each layer")
        entries = Namespace.of(namespace, layouts, group, pages_per_block)
        number = next(self._attachment_ids)
        request = partial(
            wire.Attach,
            name=namespace,
            layouts=layouts,
            label=label,
            group=group,
            identity=dict(identity),
            replaces=replaces,
            pages_per_block=pages_per_block,
        )
        cache = Cache(self, number, entries, request, export(memory), label, pages_per_block)
        try:
            with self._lock:
                try:
                    cache._attach(self._connect())
                except KvdError as error:
                    cache.attached._fail(error)
                self._caches.append(cache)
            if wait:
                with suppress(*self._tolerated):
                    cache.attached.result(self._timeout)
        except KvdError:
            cache.close()
            raise
        return cache

    def call(self, request: wire.Request) -> Future[tuple[wire.Reply, int]]:
        """Passes on a request that another process has made. Gives the reply and the boot id."""
        future: Future[tuple[wire.Reply, int]] = Future(lambda reply, boot: (reply, boot))
        if isinstance(request, wire.Notice):
            self._notify(request)
            future._resolve(wire.Done(), 0)
            return future
        return self._send(request, future)

    def close(self) -> None:
        """Releases this client's hits, and waits until the daemon has let go of its memory."""
        with self._lock:
            if not self._connection or self._connection.close(self._timeout):
                for cache in self._caches:
                    cache._export.close()
            self._caches.clear()
            self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> Connection:
        """Returns the live connection, or dials a new one. It does not wait for a greeting."""
        with self._lock:
            if self._closed:
                raise KvdError("the client is closed")
            connection = self._connection
            if connection:
                connection.read()
                if not connection.error:
                    for cache in self._caches:
                        cache._retry(connection)
                    self._send_description(connection)
                    return connection
                refused = isinstance(connection.error, VersionMismatch | Overloaded)
                if refused and time.monotonic() < self._dialled_at + _RETRY_AFTER_REFUSAL:
                    raise copy(connection.error)
            self._dialled_at = time.monotonic()
            self._connection = Connection(self.run_dir, self._operator)
            for cache in self._caches:
                cache._attach(self._connection)
            return self._connection

    def _notify(self, request: wire.Notice) -> None:
        """A description goes to later daemons too."""
        if not isinstance(request, wire.Describe):
            if self.speaks(_FIRST_VERSIONS[type(request)]):
                self._tell(request)
            return
        with self._lock, suppress(KvdError):
            self._description = request
            self._described_to = None
            self._connect()

    def _send_description(self, connection: Connection) -> None:
        """Sends it once to each daemon, after that has said which protocol it speaks."""
        if self._description and connection.boot and self._described_to is not connection:
            self._described_to = connection
            if connection.version >= wire.DESCRIBE_VERSION:
                connection.send(self._description, Future(ignore))

    def _send(self, request: wire.Request, future: F) -> F:
        try:
            self._connect().send(request, future)
        except KvdError as error:
            future._fail(error)
        return future
