"""Shares the engine's memory among the hits that are to be loaded, oldest first.

A hit waits in line until its request could run, since the engine would evict a prefix that is
loaded long before that.

What must stay true: loads that never end leave room for their own requests and for each running
one, and together they hold no more than `hold_limit`.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..planner import Sizes, hold_limit
from ..request import KeySpace
from ..trace import RequestTrace
from .room import Room


class Prompt(NamedTuple):
    request_id: str
    key_space: KeySpace
    keys: list[bytes]  # of its blocks, from the first on
    tokens: int
    local_tokens: int  # that the engine has already
    output_tokens: int  # that the engine wants room for as it admits the request
    is_waiting: Callable[[], bool]  # until the engine has admitted or dropped the request


@dataclass(eq=False)
class Claim:
    """The pages of a load, and those before them. It lasts while something refers to it."""

    blocks: int
    trace: RequestTrace  # of the request that loads them
    allocated_tokens: int = 0  # which the engine no longer counts as free


class _Promise(NamedTuple):
    """Memory that a waiting request will need. Once loaded, the engine counts it as free again."""

    tokens: int
    is_waiting: Callable[[], bool]


class Line:
    def __init__(self, sizes: Sizes, room: Room) -> None:
        self._sizes = sizes
        self._room = room
        self._waiting: dict[str, None] = {}  # by the name of each lookup
        self._promises: list[_Promise] = []
        self._claims: weakref.WeakSet[Claim] = weakref.WeakSet()
        self._by_end: weakref.WeakValueDictionary[bytes, Claim] = weakref.WeakValueDictionary()

    def claim_on(self, prompt: Prompt, blocks: int) -> Claim | None:
        """That of another request which is loading the same prefix."""
        return self._by_end.get(_end_of(prompt, blocks))

    def blocks_for(self, name: str, prompt: Prompt, blocks: int) -> int | None:
        """How many of a hit's blocks may be loaded now, or None if it should wait in line."""
        self._waiting.setdefault(name)
        if next(iter(self._waiting)) != name:
            return None
        running_tokens = self._room.longest_running_tokens()
        own_tokens = prompt.tokens + prompt.output_tokens - prompt.local_tokens
        limit = min(hold_limit(self._sizes), self._blocks_beside(max(running_tokens, own_tokens)))
        held_blocks = sum(claim.blocks for claim in self._claims)
        wanted = min(blocks, limit)
        possible = min(wanted, limit - held_blocks, self._free_blocks(prompt))
        will_have_more = held_blocks or running_tokens
        return None if possible < wanted and will_have_more else max(0, possible)

    def leave(self, name: str) -> None:
        self._waiting.pop(name, None)

    def claim(self, prompt: Prompt, blocks: int, trace: RequestTrace) -> Claim:
        claim = Claim(blocks, trace)
        self._claims.add(claim)
        self._by_end[_end_of(prompt, blocks)] = claim
        tokens = blocks * self._sizes.block_tokens - prompt.local_tokens
        self._promises.append(_Promise(tokens, prompt.is_waiting))
        return claim

    def _blocks_beside(self, request_tokens: int) -> int:
        """One block is spared for the engine's rounding."""
        return self._sizes.engine_blocks - self._sizes.groups[0].blocks_in(request_tokens) - 1

    def _free_blocks(self, prompt: Prompt) -> int:
        """How far the prompt could be extended in memory that no other hit needs."""
        self._promises = [promise for promise in self._promises if promise.is_waiting()]
        promised = sum(promise.tokens for promise in self._promises)
        allocated = sum(claim.allocated_tokens for claim in self._claims)
        free_tokens = self._room.free_tokens() - max(0, promised - allocated)
        return (prompt.local_tokens + free_tokens) // self._sizes.block_tokens


def _end_of(prompt: Prompt, blocks: int) -> bytes:
    return prompt.keys[blocks - 1] + prompt.key_space.salt
