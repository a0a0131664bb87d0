"""Chooses which blocks of a sliding-window group are worth storing.

A hit loads only the window before its end. So a block is of use only if it lies just before a
place where a later request's hit can end. These are such places:

- the end of the prompt and a little before it, for the same prompt, a hand-off, another question
  about the same text, or a next turn whose template rewrites the last tokens;
- the end of the output, for the next turn;
- the point at which this request parts from an earlier one, such as the end of a system prompt;
- every multiple of `Sizes.window_interval`, if that is set.

The second request with a shared prefix finds where it ends, but no window there. So it computes the
prefix and stores that window, and the third one hits.
"""

import math

from .planner import Group, Sizes
from .request import TrackedRequest

_PROMPT_SLACK = 0.25  # of a window, by which a hit may end before the end of the prompt


def worth_storing(sizes: Sizes, group: Group, request: TrackedRequest, ready: range) -> list[range]:
    """The parts of `ready` to store now, in order and apart."""
    if not _is_sparse(sizes, group):
        return [ready]
    slack = sizes.held_back + max(int(group.retained * _PROMPT_SLACK), _step(sizes))
    first = _window(sizes, group, request.prompt_tokens - slack).start
    stop = request.prompt_tokens // group.block_tokens if _can_wait(sizes, group) else ready.stop
    ranges = [range(first, stop), _window(sizes, group, request.shared_tokens)]
    if sizes.window_interval:
        interval = sizes.window_interval
        first_end = ready.start * group.block_tokens // interval * interval
        last_end = (ready.stop + group.window_blocks) * group.block_tokens
        ranges += [_window(sizes, group, end) for end in range(first_end, last_end + 1, interval)]
    return _merged([range(max(r.start, ready.start), min(r.stop, ready.stop)) for r in ranges])


def at_the_end(sizes: Sizes, group: Group, request: TrackedRequest, computed_tokens: int) -> range:
    """The blocks of the output's last window, which `worth_storing` has left for the end."""
    if not (_is_sparse(sizes, group) and _can_wait(sizes, group)):
        return range(0)
    window = _window(sizes, group, computed_tokens)
    return range(max(window.start, request.prompt_tokens // group.block_tokens), window.stop)


def _is_sparse(sizes: Sizes, group: Group) -> bool:
    """Only a group that keeps all tokens can show where a request parts from an earlier one."""
    has_full_group = any(not other.retained for other in sizes.groups)
    return bool(group.retained) and has_full_group and sizes.window_interval is not None


def _can_wait(sizes: Sizes, group: Group) -> bool:
    """Whether the engine still has the last window whenever a request ends.

    Otherwise the whole output is stored as it is computed.
    """
    ends_at_last_block = not (sizes.drops_last_block or sizes.hash_lookahead)
    is_aligned = _step(sizes) == group.block_tokens and (group.retained + 1) % _step(sizes) == 0
    return ends_at_last_block and is_aligned


def _window(sizes: Sizes, group: Group, tokens: int) -> range:
    """The blocks that a lookup needs for the longest hit within `tokens`."""
    end = max(0, tokens) // _step(sizes) * _step(sizes) // group.block_tokens
    if not end:
        return range(0)
    return range(max(0, end - group.window_blocks), end + int(sizes.drops_last_block))


def _step(sizes: Sizes) -> int:
    """A hit ends on a multiple of this many tokens."""
    return math.lcm(*(group.block_tokens for group in sizes.groups))


def _merged(ranges: list[range]) -> list[range]:
    result: list[range] = []
    for blocks in sorted(filter(None, ranges), key=lambda blocks: blocks.start):
        if result and blocks.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, blocks.stop))
        else:
            result.append(blocks)
    return result
