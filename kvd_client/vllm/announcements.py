"""The daemon's KV events, passed on through the engine's own publisher."""

import time
from itertools import groupby, islice
from typing import Any

import msgspec
from vllm.distributed import kv_events

from ..client import Client
from ..events import BlockRemoved, BlockStored, Change
from ..futures import Future
from ..wire import About, Changes
from . import compat
from .metadata import StorePart

_BATCH_BLOCKS = 512
_PATIENCE = 1.0  # for an answer that the daemon has said comes soon
_LINGER = 0.1  # after a copy, whose events come a moment later


def describe(part: StorePart, request: Any, block_tokens: int, about: About) -> StorePart:
    """Adds what events say of the blocks."""
    start, stop = part.start * block_tokens, (part.start + len(part.hashes)) * block_tokens
    extra_keys, media = [], 0
    for first in range(start, stop, block_tokens):
        keys, media = compat.extra_keys(request, first, first + block_tokens, media)
        extra_keys.append(keys)
    said = compat.event_extra_keys(extra_keys) if any(extra_keys) else None
    return part._replace(tokens=request.all_token_ids[start:stop], extra_keys=said, about=about)


class Announcements:
    def __init__(self, client: Client, block_pool: Any) -> None:
        self._client = client
        self._told: dict[
            tuple[int | None, str, bytes], None
        ] = {}  # group, medium and hash, parents first
        self._watch: Future[Changes] | None = None  # None while what was told is being withdrawn
        self._watched: tuple[int | None, str] = None, ""  # boot id and namespace
        self._promised_until = float(
            "inf"
        )  # until the first step, however long the engine takes to start
        self._linger_until = self._stepped = 0.0
        compat.after_local_reset(block_pool, self._start_over)

    @property
    def needs_steps(self) -> bool:
        """An engine publishes only in a step. It must still go idle beside a busy neighbour, or it could not pause."""
        now = time.monotonic()
        if now < max(self._promised_until, self._linger_until):
            return True
        return (
            now > self._stepped + _LINGER and self._watch.done()
            if self._watch
            else bool(self._told)
        )

    def linger(self) -> None:
        self._linger_until = time.monotonic() + _LINGER

    def take(self, namespace: str) -> list[Any]:
        self._stepped = time.monotonic()
        self._promised_until = min(self._promised_until, self._stepped + _PATIENCE)
        watch, wanted = self._watch, (self._client.boot, namespace)
        if watch and (wanted != self._watched or (watch.done() and watch.exception())):
            watch = self._watch = None
        events: list[Change] = []
        if watch and watch.done():
            events, more = watch.result().events, watch.result().more
            self._remember(events)
            self._ask(namespace, fresh=False, soon=more)
        elif not watch and self._told:
            events = self._withdraw()
        elif not watch and wanted[0]:
            self._watched = wanted
            self._ask(namespace, fresh=True, soon=True)
        return [_for_vllm(event) for event in events]

    def _start_over(self) -> None:
        """vLLM has reset its own cache, and its AllBlocksCleared wipes every tier in the router."""
        self._told = {}
        self._watch = None

    def _ask(self, namespace: str, *, fresh: bool, soon: bool) -> None:
        self._watch = self._client.watch(namespace, fresh=fresh)
        self._promised_until = time.monotonic() + _PATIENCE if soon else 0

    def _remember(self, events: list[Change]) -> None:
        for event in events:
            for block_hash in event.block_hashes:
                if isinstance(event, BlockStored):
                    self._told[event.group_idx, event.medium, block_hash] = None
                else:
                    self._told.pop((event.group_idx, event.medium, block_hash), None)

    def _withdraw(self) -> list[Change]:
        """One by one, since AllBlocksCleared would take the engine's own blocks too."""
        gone = list(islice(reversed(self._told), _BATCH_BLOCKS))
        for each in gone:
            del self._told[each]
        self.linger()
        return [
            BlockRemoved([each[2] for each in run], medium, group)
            for (group, medium), run in groupby(gone, key=lambda each: each[:2])
        ]


def _for_vllm(event: Change) -> Any:
    fields = msgspec.structs.asdict(event) | {
        "block_hashes": list(map(compat.event_hash, event.block_hashes))
    }
    if isinstance(event, BlockRemoved):
        return kv_events.BlockRemoved(**fields)
    parent = event.parent_block_hash and compat.event_hash(event.parent_block_hash)
    return kv_events.BlockStored(**fields | {"parent_block_hash": parent})
