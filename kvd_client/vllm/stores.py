"""Plans the stores of one step."""

from collections.abc import Sequence

from . import planner
from .followed import Followed, Prefill
from .metadata import StorePart

NULL_BLOCK = 0  # vLLM's stand-in for a block that has left the window

States = Sequence[tuple[int, int, int]]
"""What vLLM offers of a request in this step: group, block id, and the tokens that the state covers."""


def is_due(sizes: planner.Sizes, followed: Followed, computed_tokens: int) -> bool:
    """False in most steps of a decode, at little cost."""
    if (prefill := followed.prefill) and prefill.ticket and not prefill.stored:
        return True
    return any(
        not group.is_state and (stored + 1) * group.block_tokens <= computed_tokens
        for group, stored in zip(sizes.groups, followed.stored_blocks, strict=True)
    )


def owed(sizes: planner.Sizes, followed: Followed) -> int:
    """The blocks that a hand-off has yet to store."""
    if not (prefill := followed.prefill) or prefill.stored:
        return 0
    return sum(
        1 if group.is_state else max(1, group.blocks_in(prefill.handoff.tokens) - stored)
        for group, stored in zip(sizes.groups, followed.stored_blocks, strict=True)
    )


class StorePlan:
    """At most `room` blocks of one request. Moves the request's marks past what it takes."""

    def __init__(
        self, sizes: planner.Sizes, followed: Followed, table: Sequence[list[int]], room: int
    ) -> None:
        self.parts: list[StorePart] = []
        self._sizes = sizes
        self._followed = followed
        self._hashes = followed.request.block_hashes
        self._table = table
        self._room = room

    def add_blocks(self, computed_tokens: int) -> None:
        stored = self._followed.stored_blocks
        for number, group in enumerate(self._sizes.groups):
            if group.is_state:
                continue
            blocks = planner.store_range(group, stored[number], computed_tokens, len(self._hashes))
            block_ids = self._table[number][blocks.start : blocks.stop]
            start = blocks.start + block_ids.count(NULL_BLOCK)  # they lead
            stop = min(blocks.stop, start + self._room)
            if start < stop:
                self._add(
                    number,
                    start,
                    group.keys(self._hashes, start, stop),
                    self._table[number][start:stop],
                )
            stored[number] = max(stored[number], stop)

    def add_states(self, states: States) -> None:
        for number, block_id, tokens in states:
            group = self._sizes.groups[number]
            block, inside = divmod(tokens, group.block_tokens)
            if (
                self._room
                and not inside
                and block != self._followed.stored_blocks[number]
                and (keys := group.keys(self._hashes, block - 1, block))
            ):
                self._add(number, block - 1, keys, [block_id])
                self._followed.stored_blocks[number] = block

    def add_tails(self, prefill: Prefill, computed_tokens: int) -> None:
        """All of them, once the full blocks are on their way, or none."""
        tokens, tails = prefill.handoff.tokens, []
        if computed_tokens < tokens or (self._sizes.has_states and computed_tokens != tokens):
            return
        for number, group in enumerate(self._sizes.groups):
            (full, inside), stored = (
                divmod(tokens, group.block_tokens),
                self._followed.stored_blocks[number],
            )
            needed = self._table[number][group.first_needed(tokens) : group.blocks_in(tokens)]
            if NULL_BLOCK in needed or (stored < full and not group.is_state):
                return
            if inside:
                tails.append((number, full, [prefill.handoff.tail], needed[-1:]))
            elif group.is_state and stored != full:
                tails.append(
                    (number, full - 1, group.keys(self._hashes, full - 1, full), needed[-1:])
                )
        if len(tails) <= self._room:
            for number, start, keys, block_ids in tails:
                self._add(number, start, keys, block_ids)
                if keys != [prefill.handoff.tail]:
                    self._followed.stored_blocks[number] = start + 1
            prefill.stored = True

    def _add(self, number: int, start: int, keys: list[bytes], block_ids: list[int]) -> None:
        group = self._sizes.groups[number]
        parent = group.keys(self._hashes, start - 1, start)[0] if start else None
        self.parts.append(StorePart(number, keys, parent, not group.retained, block_ids, start))
        self._room -= len(block_ids)
