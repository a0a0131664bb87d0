"""Seeded traces: lists of requests, each a list of block keys."""

import itertools
import random


def _keys(name, count):
    return [b"%d %d" % (name, number) for number in range(count)]


def by_recency(seed, requests, depth, fresh=0.3, shape="exponential"):
    """A prompt's chance to come again depends on its place in the LRU stack alone."""
    randomness, stack, names, trace = random.Random(seed), [], itertools.count(), []
    draw = {
        "exponential": lambda: randomness.expovariate(1 / depth),
        "uniform": lambda: randomness.uniform(0, 2 * depth),
        "heavy tail": lambda: depth / 4 * (randomness.paretovariate(0.8) - 1),
    }[shape]
    for _ in range(requests):
        place = int(draw())
        is_new = place >= len(stack) or randomness.random() < fresh
        stack.append(
            _keys(next(names), randomness.randint(2, 18)) if is_new else stack.pop(-1 - place)
        )
        trace.append(stack[-1])
    return trace


def sessions(
    seed, requests, pause, one_off, turns=lambda randomness: 1 + int(randomness.expovariate(1 / 4))
):
    """Conversations that grow by a few blocks a turn, among prompts that never return."""
    randomness, events = random.Random(seed), []
    for name in itertools.count():
        if len(events) >= requests:
            return [keys for _, keys in sorted(events)][:requests]
        time, length = len(events), randomness.randint(4, 16)
        for _ in range(1 if randomness.random() < one_off else turns(randomness)):
            events.append((time, _keys(name, length)))
            time, length = (
                time + randomness.expovariate(1 / pause),
                length + randomness.randint(0, 3),
            )
    raise AssertionError
