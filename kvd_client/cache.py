"""Memory that is attached to the daemon, and the copies to and from it.

What must stay true: a copy's fence is recorded and its request is sent under one lock.
"""

import os
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

from . import wire
from .caller import CacheSalt, F
from .connection import Connection
from .errors import AttachFailed, BadRequest, KvdError
from .exports import Export
from .futures import Future, ignore
from .hits import Hit, PendingHit
from .layout import Namespace

if TYPE_CHECKING:
    from .client import Client

_FIRST_BACK_OFF = 1.0  # seconds, after an attach has failed
_LONGEST_BACK_OFF = 300.0


class Cache:
    """Attached memory. Leave the blocks of a store or a load alone until its future is done.

    On a GPU, a copy waits for the work that was queued on the current stream when it was asked for.
    """

    def __init__(
        self,
        client: "Client",
        number: int,
        namespace: Namespace,
        request: Callable[[int, wire.Memory], wire.Attach],
        export: Export,
        label: str = "",
        pages_per_block: int = 1,
    ) -> None:
        self.namespace = namespace
        self.attached = Future(ignore)  # the latest attach
        self._client = client
        self._number = number
        self._request = request
        self._export = export
        self._label = label or namespace.name
        self._has_pages = pages_per_block > 1
        self._is_suspended = False
        self._next_try = 0.0
        self._back_off = _FIRST_BACK_OFF

    def store(
        self,
        hashes: Sequence[bytes],
        block_ids: Sequence[int],
        *,
        parent: bytes | None = None,
        tokens: Sequence[int] | None = None,
        salt: bytes = b"",
        boot: int | None = None,
        chained: bool = True,
        turn: tuple[int, int] = (0, 1),
        extra_keys: list[Any] | None = None,
        about: wire.About | None = None,
        tenant: CacheSalt = None,
        deadline: float | None = None,
    ) -> Future[wire.Stored]:
        """Copies blocks into the daemon.

        `parent` is the hash before `hashes[0]`. If it is given, the prefix is evicted tail first.
        Blocks of a group with a window are not `chained`. With `boot`, any other daemon refuses the
        store. Blocks that come with `tokens` are announced in KV events, with `extra_keys` and
        `about`. `tenant` is the request's `cache_salt`, which says whose the entries are.

        Ranks with the same bytes can divide the copying. Each gives `turn` as its replica rank and
        the number of replicas, `n`, and then copies every n-th block.

        `deadline` is a time of `time.monotonic`. The daemon discards a copy that ends later. From
        then on the blocks may be reused, even if the future is not done.
        """
        replica_rank, replicas = turn
        hashes = list(hashes)
        token_ids = None if tokens is None else list(tokens)

        def request(connection: Connection, future: Future[Any]) -> wire.Store:
            ids, page_ids = self._encode_ids(block_ids)
            due = None if deadline is None else connection.to_daemon_clock(deadline)
            return wire.Store(
                self._number,
                boot,
                hashes,
                ids,
                parent,
                salt,
                token_ids,
                self._export.fence(future),
                chained,
                replica_rank,
                replicas,
                extra_keys,
                about or wire.About(),
                wire.tenant_of(tenant),
                page_ids,
                due,
            )

        future: Future[wire.Stored] = Future(lambda stored, _: stored)
        return self._copy(request, future)

    def lookup(
        self,
        hashes: Sequence[bytes],
        *,
        salt: bytes = b"",
        readers: int = 1,
        tenant: CacheSalt = None,
    ) -> PendingHit:
        return self._client.lookup(
            [wire.Want(self.namespace.salted(salt), list(hashes))], readers=readers, tenant=tenant
        )

    def load(
        self,
        hit: Hit | tuple[int, int],
        block_ids: Sequence[int],
        *,
        start: int = 0,
        layers: wire.LayerSlice | None = None,
    ) -> Future[None]:
        """Copies the hit's blocks from number `start` on, and counts as one of its readers.

        A daemon that does not speak `wire.SLICE_VERSION` ignores `layers`, and copies them all.
        If a block has several pages, those given as `wire.NO_PAGE` are left out.
        """
        boot, hit_id = (hit.boot, hit.id) if isinstance(hit, Hit) else hit

        def request(_: Connection, future: Future[Any]) -> wire.Load:
            ids, page_ids = self._encode_ids(block_ids)
            fence = self._export.fence(future)
            return wire.Load(self._number, boot, hit_id, start, ids, fence, layers, page_ids)

        return self._copy(request, Future(ignore))

    def suspend(self) -> Future[None]:
        """Detaches until `resume`. Copies under way are cancelled, and new ones fail.

        When the future is done, the memory's pages may be freed or replaced.
        """
        with self._client._lock:
            self._is_suspended = True
            self.attached = Future(ignore)
            self.attached._fail(BadRequest("the memory is suspended; resume it first"))
            return self._client._tell(wire.Detach(self._number, returning=True))

    def resume(self) -> None:
        """Attaches the pages now at the memory's addresses. The outcome is in `attached`."""
        with self._client._lock:
            if not self._is_suspended:
                return
            try:
                connection = self._client._connect()
            except KvdError as error:
                connection = None
                self.attached._fail(error)
            self._is_suspended = False
            # A new id, since a frozen daemon may read this attach before the detach.
            self._number = next(self._client._attachment_ids)
            self._back_off = _FIRST_BACK_OFF
            if connection:
                self._attach(connection)

    def close(self) -> Future[None]:
        """Detaches. The future is done when the daemon has let go of the memory."""
        with self._client._lock, suppress(ValueError):
            self._client._caches.remove(self)
        return self._client._send(
            wire.Detach(self._number), Future(lambda *_: self._export.close())
        )

    def _encode_ids(self, ids: Sequence[int]) -> tuple[list[int], bytes]:
        """Gives a request's `block_ids` and `page_ids`, of which one is empty."""
        if not self._has_pages:
            return list(ids), b""
        try:
            return [], struct.pack(f"<{len(ids)}i", *ids)
        except struct.error as error:
            raise BadRequest(f"page ids must be 32-bit integers ({error})") from None

    def _copy(self, request: Callable[[Connection, Future[Any]], wire.Request], future: F) -> F:
        try:
            # Without the lock, another thread could take the fence before its job is sent.
            with self._client._lock:
                connection = self._client._connect()
                if self.attached._error:
                    raise copy(self.attached._error)
                connection.send(request(connection, future), future)
        except KvdError as error:
            future._fail(error)
        return future

    def _retry(self, connection: Connection) -> None:
        """Repeats an attach that has failed, at growing intervals."""
        if self.attached._error and not self._is_suspended and time.monotonic() > self._next_try:
            self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF)
            self._attach(connection)

    def _attach(self, connection: Connection) -> None:
        if self._is_suspended:
            return
        self._next_try = time.monotonic() + self._back_off
        self.attached = Future(ignore)
        connection.afterlife = max(connection.afterlife, self._export.afterlife)
        fds: list[int] = []
        try:
            memory, fds = self._export.describe()
            version = wire.first_version_with(memory)
            connection.send_on_lifeline(
                self._request(self._number, memory), self.attached, fds, since=version
            )
        except KvdError as error:
            self._give_up(connection, error)
        except OSError as error:
            self._give_up(connection, AttachFailed(f"cannot export the memory ({error.strerror})"))
        finally:
            for fd in fds:
                os.close(fd)

    def _give_up(self, connection: Connection, error: KvdError) -> None:
        """The daemon has not heard of this attach, but its operator should."""
        self.attached._fail(error)
        if connection.version >= wire.REPORT_VERSION:
            label = wire.sentence(self._label)
            notice = wire.CannotAttach(self._number, label, wire.sentence(str(error)))
            with suppress(KvdError):
                connection.send(notice, Future(ignore))
