"""Estimates the rate of return for each kind and age, from little evidence.

Most kinds are too rare to be measured on their own. So a rate is taken to be a product: the rate
of all keys at that age, and a factor for each trait at that age. The traits are fitted in turn,
each to what the ones before it have left unexplained. A factor with little evidence stays near 1.
"""

import numpy as np

from .ages import SHAPE, Floats
from .kinds import TRAITS

_AGE_AXIS = len(TRAITS)
_PRIOR = 4  # A factor needs this many requests to get halfway to what they show.


def common(returns: Floats, exposure: Floats) -> Floats:
    """The rate by bucket, of all kinds together."""
    rates: Floats = returns.sum(axis=0) / np.maximum(exposure.sum(axis=0), 1)
    return rates


def by_kind(returns: Floats, exposure: Floats, keys_a_request: float) -> Floats:
    """Keys return a request at a time, so one request's keys are the unit of evidence."""
    prior = _PRIOR * keys_a_request
    shape = (*TRAITS, SHAPE[1])
    rates = np.broadcast_to(common(returns, exposure), shape)
    returns = returns.reshape(shape)
    exposure = exposure.reshape(shape)
    for trait in reversed(range(len(TRAITS))):
        others = tuple(axis for axis in range(len(TRAITS)) if axis != trait)
        seen = returns.sum(axis=others, keepdims=True)
        expected = (rates * exposure).sum(axis=others, keepdims=True)
        at_any_age = _ratio(
            seen.sum(axis=_AGE_AXIS, keepdims=True),
            expected.sum(axis=_AGE_AXIS, keepdims=True),
            prior,
        )
        rates = (
            rates * at_any_age * _ratio(_smoothed(seen), _smoothed(expected) * at_any_age, prior)
        )
    return rates.reshape(SHAPE)


def _ratio(seen: Floats, expected: Floats, prior: float) -> Floats:
    return (seen + prior) / (expected + prior)


def _smoothed(values: Floats) -> Floats:
    """Each bucket also gets half of the evidence of its neighbours."""
    result = values.copy()
    result[..., 1:] += values[..., :-1] / 2
    result[..., :-1] += values[..., 1:] / 2
    return result
