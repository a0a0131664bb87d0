"""Every request gets one reply, from a client or a peer alike."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from kvd_client.codec import Decoder, salvage_id
from kvd_client.errors import BadRequest, KvdError
from kvd_client.wire import Message, Refused

from .node import Node

T = TypeVar("T")
Answer = Message | Coroutine[Any, Any, Message]
"""A handler checks and takes what it needs at once, so that requests act in the order sent."""

log = logging.getLogger(__name__)


def answer(
    node: Node,
    frames: list[bytes],
    decoder: Decoder[tuple[int, T]],
    handle: Callable[[T], Answer],
    send: Callable[[tuple[int, int, Message]], object],
) -> None:
    def refuse(error: Exception) -> Refused:
        if not isinstance(error, KvdError):
            log.error("a request failed unexpectedly", exc_info=error)
            error = KvdError(
                f"the daemon failed on this request ({error!r}); its log has the details"
            )
        node.counters.add("refusals", label=error.code)
        log.debug("refused a request: %s", error)
        return Refused(error.code, str(error))

    async def finish(request_id: int, work: Coroutine[Any, Any, Message]) -> None:
        try:
            body = await work
        except Exception as error:  # noqa: BLE001
            body = refuse(error)
        send((request_id, node.boot, body))

    node.lag.sample()
    request_id = None
    try:
        if len(frames) != 1:
            raise BadRequest(f"a request is one frame, not {len(frames)}")
        request_id, request = decoder.decode(frames[0])
        result = handle(request)
    except Exception as error:  # noqa: BLE001
        result = refuse(error)
    if request_id is None:
        request_id = salvage_id(b"".join(frames[:1]))
    if isinstance(result, Message):
        send((request_id, node.boot, result))
    else:
        node.spawn(finish(request_id, result))


def require_distinct(values: list[Any], what: str) -> None:
    if len(set(values)) != len(values):
        raise BadRequest(f"{what} must all differ")
