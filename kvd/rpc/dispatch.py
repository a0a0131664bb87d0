"""Gives every request one reply, whether it comes from a client or from a peer."""

import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from kvd.cache.keys.table import KEY_TABLE
from kvd.metrics.counters import Counters
from kvd.metrics.lag import Lag
from kvd_client.codec import Decoder, salvage_id
from kvd_client.errors import BadRequest, KvdError
from kvd_client.wire import Message, Refused, Want

from .tasks import spawn

T = TypeVar("T")

Answer = Message | Coroutine[Any, Any, Message]
"""A handler checks and takes what it needs at once, so that requests act in the order sent."""

Send = Callable[[tuple[int, int, Message]], object]
log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, boot: int, counters: Counters) -> None:
        self.boot = boot
        self._counters = counters
        self._lag = Lag(counters)

    def answer(
        self,
        frames: list[bytes],
        decoder: Decoder[tuple[int, T]],
        handle: Callable[[T], Answer],
        send: Send,
    ) -> None:
        self._lag.sample()
        request_id = None
        try:
            if len(frames) != 1:
                raise BadRequest(f"a request is one frame, not {len(frames)}")
            request_id, request = decoder.decode(frames[0])
            result = handle(request)
        except Exception as error:  # noqa: BLE001
            result = self._refuse(error)
        if request_id is None:
            request_id = salvage_id(frames[0] if frames else b"")
        if isinstance(result, Message):
            self._reply(request_id, result, send)
        else:
            spawn("request", self._finish(request_id, result, send))

    async def _finish(
        self, request_id: int, work: Coroutine[Any, Any, Message], send: Send
    ) -> None:
        try:
            body = await work
        except Exception as error:  # noqa: BLE001
            body = self._refuse(error)
        self._reply(request_id, body, send)

    def _reply(self, request_id: int, body: Message, send: Send) -> None:
        try:
            send((request_id, self.boot, body))
        except BadRequest as error:  # the reply is too large to encode
            send((request_id, self.boot, self._refuse(error)))

    def _refuse(self, error: Exception) -> Refused:
        if not isinstance(error, KvdError):
            log.error("a request failed unexpectedly", exc_info=error)
            error = KvdError(
                f"the daemon failed on this request ({error!r}); its log has the details"
            )
        self._counters.add("refusals", label=error.code)
        log.debug("refused a request: %s", error)
        return Refused(error.code, str(error))


def require_distinct(values: list[Any], what: str) -> None:
    if len(set(values)) != len(values):
        raise BadRequest(f"{what} must all differ")


def check_wants(wants: Sequence[Want]) -> None:
    for want in wants:
        if not KEY_TABLE.are_distinct(want.hashes):
            raise BadRequest("the hashes of a lookup must all differ")
    if len(wants) > 1:  # a load finds its group by its memory's namespace
        namespaces = [want.namespace.salted(b"") for want in wants]
        require_distinct(namespaces, "the groups' namespaces, salt aside,")
