"""Seeded traces for `kvd.bench.replay`."""

import heapq
import itertools
import random

from kvd.bench.replay import Request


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
        trace.append(Request(stack[-1]))
    return trace


def sessions(
    seed, requests, pause, one_off, turns=lambda randomness: 1 + int(randomness.expovariate(1 / 4))
):
    """Conversations that grow by a few blocks a turn, among prompts that never return."""
    randomness, events = random.Random(seed), []
    for name in itertools.count():
        if len(events) >= requests:
            return [Request(keys) for _, keys in sorted(events)][:requests]
        time, length = len(events), randomness.randint(4, 16)
        for _ in range(1 if randomness.random() < one_off else turns(randomness)):
            events.append((time, _keys(name, length)))
            time, length = (
                time + randomness.expovariate(1 / pause),
                length + randomness.randint(0, 3),
            )
    raise AssertionError


def agents(seed, requests, at_once, pause_after):
    """Long sessions that grow slowly. `pause_after` draws an output, its ending and a pause."""
    randomness = random.Random(seed)
    names = itertools.count()
    due = [(randomness.random(), next(names), 30) for _ in range(at_once)]
    trace = []
    while len(trace) < requests:
        time, name, length = heapq.heappop(due)
        output_tokens, ending, pause = pause_after(randomness)
        trace.append(Request(_keys(name, length), output_tokens, ending))
        if length > 70:
            name = next(names)
            length = 30
        heapq.heappush(due, (time + pause, name, length + randomness.randint(0, 2)))
    return trace
