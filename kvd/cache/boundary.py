"""How long a hit is, given what each cache group has."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvd_client.wire import Want


def longest(
    wants: Sequence[Want],
    costs: Sequence[NDArray[np.int64]] | Sequence[NDArray[np.bool_]],
    budget: int = 0,
) -> int:
    """The most tokens, in whole blocks of every group, whose needed blocks cost at most `budget` in all.

    With "is missing" as the cost and no budget, that is the longest prefix that can be restored.
    """
    step, steps = _steps(wants)
    if not steps or not any(map(np.count_nonzero, costs)):
        return steps * step
    total = np.zeros(steps + 1, np.int64)
    for want, cost in zip(wants, costs, strict=True):
        running = np.zeros(len(cost) + 1, np.int64)
        np.cumsum(cost, out=running[1:])
        stride = step // want.namespace.block_tokens
        total += running[want.beyond :: stride][: steps + 1]
        if want.window:
            total -= running[(np.arange(steps + 1) * stride - want.window).clip(min=0)]
    total[0] = 0
    return (steps - int((total[::-1] <= budget).argmax())) * step


def whole(wants: Sequence[Want]) -> int:
    """The tokens of a hit that misses nothing."""
    step, steps = _steps(wants)
    return step * steps


def needed(want: Want, tokens: int) -> slice:
    """The blocks of one group that a hit of `tokens` needs."""
    end = tokens // want.namespace.block_tokens
    return slice(max(0, end - want.window) if want.window else 0, end and end + want.beyond)


def handed_off(want: Want) -> slice:
    """The blocks of one group that a ticket covers. The last may be partial, so groups need not end together."""
    return slice(max(0, len(want.hashes) - want.window) if want.window else 0, len(want.hashes))


def _steps(wants: Sequence[Want]) -> tuple[int, int]:
    step = math.lcm(*(want.namespace.block_tokens for want in wants))
    return step, max(
        0, min((len(want.hashes) - want.beyond) * want.namespace.block_tokens for want in wants)
    ) // step
