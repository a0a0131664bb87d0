"""Which blocks to look up, load and store. Pure arithmetic: ranges are block numbers within a request."""

from collections.abc import Sequence
from typing import NamedTuple

from ..layout import Namespace
from ..wire import MAX_BLOCKS, Want


class Group(NamedTuple):
    block_tokens: int
    hashes_a_block: int = 1
    retained: int = 0  # the tokens before a position that computing it needs; 0 for all
    is_state: bool = False  # a block is a recurrent state, good for one position alone

    def first_needed(self, tokens: int) -> int:
        return max(0, tokens - self.retained) // self.block_tokens if self.retained else 0

    def blocks_in(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def keys(self, hashes: Sequence[bytes], start: int, stop: int) -> list[bytes]:
        step = self.hashes_a_block
        return list(hashes[(start + 1) * step - 1 : stop * step : step])


class Sizes(NamedTuple):
    groups: tuple[Group, ...]
    engine_blocks: int
    longest_request_blocks: int
    drops_last_block: bool = (
        False  # a drafter's KV depends on the next token, which only the next block vouches for
    )
    held_back: int = 1  # prompt tokens that a decoder computes itself
    hash_lookahead: int = (
        0  # tokens after a block that its hash covers too, in place of dropping the last block
    )

    @property
    def is_plain(self) -> bool:
        """Whether any prefix of a hit is a hit too."""
        return not any(group.retained for group in self.groups)

    @property
    def has_states(self) -> bool:
        return any(group.is_state for group in self.groups)

    @property
    def block_tokens(self) -> int:
        return min(group.block_tokens for group in self.groups)


def hold_limit(sizes: Sizes) -> int:
    """The most engine blocks that copies may hold: with a frozen daemon, the engine runs on the rest."""
    return max(sizes.engine_blocks - sizes.longest_request_blocks, sizes.engine_blocks // 2)


def wants(
    sizes: Sizes, namespaces: Sequence[Namespace], hashes: Sequence[bytes], request_tokens: int
) -> list[Want]:
    """The engine must run the last token. A state must stop short of it, and a window reach one token further back."""
    result = []
    for group, namespace in zip(sizes.groups, namespaces, strict=True):
        blocks = min((request_tokens - group.is_state) // group.block_tokens, MAX_BLOCKS)
        window = 1 if group.is_state else group.retained and group.blocks_in(group.retained + 1)
        beyond = int(sizes.drops_last_block and not group.is_state)
        result.append(
            Want(namespace, group.keys(hashes, 0, blocks), min(window, MAX_BLOCKS), beyond)
        )
    return result


def handoff_tokens(sizes: Sizes, prompt_tokens: int) -> int:
    """The tokens that a prefill hands over.

    A prefill with states never sees the tokens after these. Every full block needs its hash, so the
    partial last block must have all the tokens that the hash before it looks ahead to.
    """
    tokens = prompt_tokens - sizes.held_back
    in_last_block = tokens % sizes.block_tokens
    if sizes.has_states and tokens > in_last_block and in_last_block < sizes.hash_lookahead:
        return tokens - in_last_block - 1
    return tokens


def handoff_wants(
    sizes: Sizes, namespaces: Sequence[Namespace], hashes: Sequence[bytes], tokens: int, tail: bytes
) -> list[Want]:
    """Exactly what computing on from `tokens` needs. A partial last block goes under the key `tail`."""
    result = []
    for group, namespace in zip(sizes.groups, namespaces, strict=True):
        keys = group.keys(hashes, 0, tokens // group.block_tokens) + [tail] * bool(
            tokens % group.block_tokens
        )
        result.append(
            Want(namespace, keys, group.retained and len(keys) - group.first_needed(tokens))
        )
    return result


def load_ranges(sizes: Sizes, local_tokens: int, end: int) -> list[range]:
    return [
        range(
            max(local_tokens // group.block_tokens, group.first_needed(end)), group.blocks_in(end)
        )
        for group in sizes.groups
    ]


def offer(
    sizes: Sizes, request_tokens: int, local_tokens: int, hit_tokens: int, least: int, room: int
) -> int:
    """The tokens to claim beyond the engine's own hit: `least` or more, in at most `room` blocks.

    The last token is never claimed, since the engine must run it to sample.
    """
    end = min(hit_tokens, request_tokens - 1)
    if end < hit_tokens and sizes.has_states:
        return 0
    if sum(map(len, load_ranges(sizes, local_tokens, end))) > room:
        if not sizes.is_plain:
            return 0
        end = (local_tokens // sizes.block_tokens + room // len(sizes.groups)) * sizes.block_tokens
    return end - local_tokens if end - local_tokens >= least else 0


def store_range(group: Group, stored_blocks: int, computed_tokens: int, hashes: int) -> range:
    """A block needs both its hash and its KV: the last token sampled has the one without the other."""
    return range(
        stored_blocks, min(computed_tokens // group.block_tokens, hashes // group.hashes_a_block)
    )
