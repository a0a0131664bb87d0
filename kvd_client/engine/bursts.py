"""Lets the requests of a burst share one load of their common prefix.

The engine puts a load's blocks into its own prefix cache only when the load has ended. A request
that waits until then finds them there, and needs neither a copy nor blocks of its own for them.

What must stay true:

- A request waits only for a load of which it can use about half or more.
- It waits for a second load only if the first has brought it something.
"""

from typing import NamedTuple

from .planner import Sizes
from .request import KeySpace, RequestState, TrackedRequest

_BEFORE_THE_CACHE = (RequestState.LOADING, RequestState.LOADED)


class _Middle(NamedTuple):
    """The hash halfway through a load. Whoever has it too shares all that comes before."""

    key_space: KeySpace
    number: int
    hash: bytes


class SharedLoads:
    def __init__(self, sizes: Sizes) -> None:
        self._hash_tokens = sizes.hash_tokens
        self._has_prefix_cache = sizes.has_prefix_cache
        self._leaders: dict[TrackedRequest, _Middle] = {}

    def lead(self, request: TrackedRequest, start_token: int, end_token: int) -> None:
        first = start_token // self._hash_tokens
        stop = min(end_token // self._hash_tokens, len(request.hashes))
        if self._has_prefix_cache and request.key_space and first < stop:
            number = (first + stop - 1) // 2
            self._leaders[request] = _Middle(request.key_space, number, request.hashes[number])

    def should_wait(self, request: TrackedRequest) -> bool:
        offer = request.offer
        has_waited_in_vain = offer.waited_with == offer.local_tokens
        if has_waited_in_vain and offer.leader_id not in self._leader_ids(request):
            return False
        offer.leader_id = next(iter(self._leader_ids(request)), None)
        if offer.leader_id is not None:
            offer.waited_with = offer.local_tokens
        return offer.leader_id is not None

    def end_step(self) -> None:
        for leader in list(self._leaders):
            if leader.state not in _BEFORE_THE_CACHE:
                del self._leaders[leader]

    def _leader_ids(self, request: TrackedRequest) -> list[str]:
        """The requests whose loads bring what this one lacks, oldest first."""
        first = request.offer.local_tokens // self._hash_tokens
        stop = min((request.tokens - 1) // self._hash_tokens, len(request.hashes))
        return [
            leader.id
            for leader, middle in self._leaders.items()
            if first <= middle.number < stop
            and request.hashes[middle.number] == middle.hash
            and request.key_space == middle.key_space
            and leader.state in _BEFORE_THE_CACHE
        ]
