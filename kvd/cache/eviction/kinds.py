"""Sorts keys into kinds, by the traits that may tell when a key will be wanted again.

A key has three traits: how often it has come back, how long the output of its last request was,
and how that output ended. An agent that has written a short tool call returns within seconds, and
one that has written its final answer may not return at all. Nothing here assumes that, though.
`History` measures what each trait is worth.

A kind is one byte, and an index into an array of the shape `TRAITS`.
"""

import numpy as np

from ..entries import Ints

_ENDINGS = 4  # the common ones, and 0 for all others
_LENGTHS = 16  # powers of two, and 0 for a request that has not said
_RETURNS = 4  # none, one, two, or more
TRAITS = (_ENDINGS, _LENGTHS, _RETURNS)
KINDS = _ENDINGS * _LENGTHS * _RETURNS

_LONGEST_LEAD = 256  # so that an ending that is no longer common gives up its class


def returns_of(kinds: Ints) -> Ints:
    return kinds % _RETURNS


def while_running(returns: Ints) -> Ints:
    """The kinds of keys whose latest request has no output yet."""
    return np.minimum(returns, _RETURNS - 1)


class Outputs:
    """Classifies outputs. It finds the common endings with the algorithm of Misra and Gries."""

    def __init__(self) -> None:
        self._endings: list[int | None] = [None] * (_ENDINGS - 1)
        self._leads = [0] * (_ENDINGS - 1)

    def kinds_after(self, kinds: Ints, output_tokens: int, ending: int | None) -> Ints:
        length = min(1 + output_tokens.bit_length(), _LENGTHS - 1)
        return (self._class_of(ending) * _LENGTHS + length) * _RETURNS + returns_of(kinds)

    def _class_of(self, ending: int | None) -> int:
        if ending is None:
            return 0
        if ending not in self._endings:
            if all(self._leads):
                self._leads = [lead - 1 for lead in self._leads]
                return 0
            self._endings[self._leads.index(0)] = ending
        place = self._endings.index(ending)
        self._leads[place] = min(self._leads[place] + 1, _LONGEST_LEAD)
        return 1 + place
