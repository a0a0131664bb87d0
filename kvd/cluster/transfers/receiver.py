"""The puller's side of a transfer.

What must stay true:
- Nothing is posted before the peer has answered, so a pull that gets no answer can just end.
- `Reception.run` lasts until nothing can write to the memory, even after a failure.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from kvd.cluster import messages
from kvd.cluster.peer import Peer
from kvd.rpc.tasks import spawn
from kvd.transport.memory import Memory
from kvd.transport.server import Source
from kvd.transport.transfer import Read, Receive, Transfer
from kvd.transport.ucx import Ucx
from kvd_client.errors import TransferFailed
from kvd_client.wire import Done, Refused

from .encryption import Batch, Cipher, Staging, cut_into_batches
from .threads import byte_threads
from .verifier import Verifier

# From one peer, being encrypted, read or decrypted. That is half of the staging buffers on either
# side, so a daemon that freezes leaves the others some.
_BATCHES_IN_FLIGHT = 8
_RENEWALS = 4  # within the time that a grant lasts


class Receiver:
    def __init__(self, ucx: Ucx, timeout: float, *, encrypt: bool) -> None:
        self.links = ucx.links
        self.timeout = timeout
        self.staging = Staging() if encrypt else None
        self._turns: WeakKeyDictionary[Peer, asyncio.Semaphore] = WeakKeyDictionary()

    def turns_of(self, peer: Peer) -> asyncio.Semaphore:
        """Each batch in flight from this peer holds one."""
        return self._turns.setdefault(peer, asyncio.Semaphore(_BATCHES_IN_FLIGHT))


class Reception:
    """One transfer. Make it just before sending the request, which takes its public fields."""

    def __init__(self, receiver: Receiver, peer: Peer, memory: Memory, verifier: Verifier) -> None:
        self.worker = receiver.links.address
        self.tag = secrets.randbits(62)
        self.reads = peer.version >= messages.READS_VERSION
        self.key_share = peer.key_shares.ours
        self.error: str | None = None
        self._receiver = receiver
        self._links = receiver.links
        self._peer = peer
        self._peers_worker = peer.worker
        self._peers_key_share = peer.key_shares.theirs
        self._memory = memory
        self._spans = verifier.spans
        self._finished = 0  # pieces
        self._decrypted: dict[int, Batch] = {}  # by number, while an earlier one is missing
        self._next_batch = 0
        self._granted_at = time.monotonic()  # the holder's timer cannot have begun earlier
        self._grant: messages.Grant | None = None
        self._verifier = verifier
        self._failed: Callable[[str], None] = lambda _error: None

    @property
    def finished_bytes(self) -> int:
        return sum(end - start for start, end in self._spans[: self._finished])

    @property
    def may_have_expired(self) -> bool:
        """If so, wrong bytes prove no damage: the holder may have reused its slots."""
        grant = self._grant
        return grant is not None and time.monotonic() > self._granted_at + grant.seconds

    async def run(self, grant: messages.Grant | None, failed: Callable[[str], None]) -> None:
        """`failed` is called at once. Afterwards, the caller finishes the verifier."""
        self._grant = grant
        self._failed = failed
        if not self.reads:
            await self._transfer_pieces(Receive(self.tag))
        elif not grant:
            self._fail("unexpected reply")
        else:
            renewing = spawn("renewing a grant", self._keep_renewing(grant))
            try:
                await self._read(grant)
            finally:
                renewing.cancel()

    def finish(self) -> None:
        """Let the holder unpin the pieces."""
        if self._grant:
            self._peer.call(messages.Finish(self._grant.id, self.finished_bytes, bool(self.error)))

    async def _read(self, grant: messages.Grant) -> None:
        if self._receiver.staging:
            cipher = Cipher(self.key_share, self._peers_key_share, grant.salt)
            batches = deque(cut_into_batches(self._spans))
            takers = [self._take_batches(grant, cipher, batches) for _ in range(_BATCHES_IN_FLIGHT)]
            await asyncio.gather(*takers)
        elif grant.source:
            await self._transfer_pieces(Read(grant.source))
        else:
            self._fail("unexpected reply")

    async def _transfer_pieces(self, operation: Read | Receive) -> None:
        transfer = Transfer(
            self._peers_worker,
            self._memory,
            self._spans,
            operation,
            landed=self._verifier.landed,
            passing=self._verifier.passing,
        )
        await self._see_through(transfer)
        self._finished = transfer.finished

    async def _see_through(self, transfer: Transfer) -> None:
        self._links.run(transfer)
        error = await transfer.error
        if error:
            self._fail(error)
        await transfer.ended

    async def _take_batches(
        self, grant: messages.Grant, cipher: Cipher, batches: deque[Batch]
    ) -> None:
        staging = self._receiver.staging
        assert staging
        while batches and not self.error:
            async with self._receiver.turns_of(self._peer):
                # With a buffer here first, the holder's is never taken only to wait.
                offset = await staging.take()
                try:
                    if batches and not self.error:
                        await self._take_batch(grant, cipher, batches.popleft(), staging, offset)
                except TransferFailed as error:
                    self._fail(str(error))
                finally:
                    staging.give_back(offset)

    async def _take_batch(
        self, grant: messages.Grant, cipher: Cipher, batch: Batch, staging: Staging, offset: int
    ) -> None:
        read = Read(await self._have_encrypted(grant, batch))
        span = (offset, offset + batch.nbytes)
        await self._see_through(Transfer(self._peers_worker, staging.memory, [span], read))
        if self.error:
            return
        self._peer.call(messages.Keep(grant.id, batch.number))
        await asyncio.get_running_loop().run_in_executor(
            byte_threads(), cipher.decrypt, batch, self._memory.view, staging.view(offset)
        )
        self._decrypted[batch.number] = batch
        while self._next_batch in self._decrypted:
            self._finished = self._decrypted.pop(self._next_batch).pieces_after
            self._next_batch += 1
        self._verifier.landed(self._finished)

    async def _keep_renewing(self, grant: messages.Grant) -> None:
        sent = self._granted_at  # The answer to a hand-off can take longer than the grant lasts.
        while True:
            await asyncio.sleep(sent + grant.seconds / _RENEWALS - time.monotonic())
            sent = time.monotonic()
            reply = await asyncio.shield(self._peer.call(messages.Keep(grant.id)))
            if isinstance(reply, Done):
                self._granted_at = sent

    async def _have_encrypted(self, grant: messages.Grant, batch: Batch) -> Source:
        call = self._peer.call(messages.Encrypt(grant.id, batch.number))
        await asyncio.wait([call], timeout=self._receiver.timeout)
        if not call.done():
            raise TransferFailed(f"no answer for {self._receiver.timeout:g} s")
        reply = call.result()
        if isinstance(reply, messages.Encrypted):
            return reply.source
        raise TransferFailed(reply.message if isinstance(reply, Refused) else "unexpected reply")

    def _fail(self, error: str) -> None:
        if not self.error:
            self.error = error
            self._failed(error)
