"""`kv_transfer_params`: a prefill request gets a ticket, and a decode request presents it.

An API caller can write these, so nothing in them is trusted. The decoder works out every key from its
own prompt, and the ticket only says where to ask.
"""

import hashlib
import hmac
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from .. import tickets
from ..client import Client
from ..wire import MAX_BLOCKS, Want
from . import compat, planner
from .followed import Decode, Followed, Handoff, Prefill
from .log import Throttled
from .planner import Sizes

TICKET = "kvd_ticket"
_NO_ERROR = ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")


def asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get(flag))


class Handoffs:
    def __init__(self, client: Client, sizes: Sizes, *, produces: bool, consumes: bool) -> None:
        self.consumes = consumes
        self._client = client
        self._sizes = sizes
        self._produces = produces
        self._key = os.urandom(32)
        self._log = Throttled()

    def read_params(self, followed: Followed) -> None:
        request = followed.request
        if self._produces and asks(request, "do_remote_decode"):
            if handoff := self._handoff_of(request):
                followed.prefill = Prefill(handoff)
                if self._sizes.has_states:
                    self._shorten(request, handoff.tokens)
        elif self.consumes and asks(request, "do_remote_prefill"):
            ticket = request.kv_transfer_params.get(TICKET)
            followed.decode = Decode(
                self._handoff_of(request), ticket if tickets.holder_of(ticket) else ""
            )

    def issue(self, request_id: str, prefill: Prefill, wants: Sequence[Want]) -> None:
        if boot := self._client.boot:
            # The requests of one n>1 call are numbered before a common id, and only one's ticket is passed on.
            call = re.sub(r"^\d+_", "", request_id).encode(errors="replace")
            subject = call + prefill.handoff.tail + bytes(prefill.attempt)
            secret = hmac.digest(self._key, subject, "sha256")[: tickets.SECRET_BYTES]
            prefill.ticket = tickets.make(boot, secret)
            prefill.issued, prefill.extended = (
                self._client.issue(prefill.ticket, wants),
                time.monotonic(),
            )

    def withdraw(self, prefill: Prefill) -> None:
        """Its blocks will be computed again, for another namespace."""
        if prefill.ticket:
            self._client.decline(prefill.ticket)
        prefill.ticket = ""
        prefill.issued = None
        prefill.stored = False
        prefill.attempt += 1

    def keep_alive(self, prefill: Prefill) -> None:
        issued = prefill.issued
        if (
            issued
            and issued.done()
            and not issued.exception()
            and time.monotonic() > prefill.extended + issued.result().lease / 5
        ):
            self._client.extend(prefill.ticket)
            prefill.extended = time.monotonic()

    def finish(self, request: Any, followed: Followed | None) -> dict[str, Any] | None:
        """A prefill always answers with params, or a router would pass the API caller's own to the decoder."""
        if followed and (decode := followed.decode) and decode.ticket and not decode.presented:
            self._client.decline(decode.ticket)
        if not (self._produces and asks(request, "do_remote_decode")):
            return None
        prefill = followed.prefill if followed else None
        ticket = prefill.ticket if prefill and self._is_good(request, prefill) else None
        if prefill and prefill.ticket:
            (self._client.extend if ticket else self._client.decline)(prefill.ticket)
        return {"do_remote_prefill": True, "do_remote_decode": False, TICKET: ticket}

    def _is_good(self, request: Any, prefill: Prefill) -> bool:
        if request.status.name not in _NO_ERROR:
            return False
        if not (issued := prefill.issued):
            trouble: object = "the request is not cached, or the daemon is absent or silent"
        elif (
            not (trouble := issued.done() and (issued.exception() or issued.result().refusal))
            and not prefill.stored
        ):
            trouble = "its blocks could not all be stored"
        if trouble:
            self._log.warning(
                "a prefill has no ticket, so its decoder may compute it again: %s", trouble
            )
        return not trouble

    def _handoff_of(self, request: Any) -> Handoff | None:
        sizes, length = self._sizes, request.num_prompt_tokens
        tokens = planner.handoff_tokens(sizes, length)
        if (
            not 0 < tokens <= MAX_BLOCKS * sizes.block_tokens
            or request.resumable
            or not compat.may_load(request)
        ):
            return None
        if sizes.has_states and any(
            each.mm_position.offset + each.mm_position.length > tokens
            for each in request.mm_features or ()
        ):
            return None
        hashed = len(request.block_hashes) * self._hash_tokens
        extra_keys, _ = compat.extra_keys(request, hashed, length)
        rest = repr(
            [tokens, request.block_hashes[-1:], request.all_token_ids[hashed:length], extra_keys]
        )
        return Handoff(tokens, b"tail" + hashlib.sha256(rest.encode(errors="replace")).digest())

    def _shorten(self, request: Any, tokens: int) -> None:
        """A state cannot be wound back, so the prefill stops where the decoder starts."""
        hashes = max(0, tokens - self._sizes.hash_lookahead) // self._hash_tokens
        compat.shorten_prompt(request, tokens, hashes)
        request.max_tokens = 1

    @property
    def _hash_tokens(self) -> int:
        group = self._sizes.groups[0]
        return group.block_tokens // group.hashes_a_block
