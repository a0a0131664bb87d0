"""Rounds in turns, and what they come to: a line of a table, and a bar of a chart."""

import random
from collections import defaultdict
from statistics import median, quantiles
from typing import NamedTuple

HEAD = "| Work | kvd | Beside | | Ratio | Target | |\n|---|---|---|---|---|---|---|"


class Row(NamedTuple):
    work: str
    unit: str  # more is better if it is a rate
    ours: list[float]
    beside: str
    theirs: list[float]
    target: float | None = None

    @property
    def is_rate(self):
        return self.unit.endswith("/s")

    @property
    def ratio(self):
        return median(self.ours) / median(self.theirs)

    @property
    def is_parity(self):
        (low, high), (their_low, their_high) = spread(self.ours), spread(self.theirs)
        return low <= their_high and their_low <= high

    @property
    def is_met(self):
        reached = self.ratio >= self.target if self.is_rate else self.ratio <= self.target
        return reached or (
            self.is_parity and (self.target <= 1 if self.is_rate else self.target >= 1)
        )


def in_turns(rounds, **contenders):
    """Each one's results, after a round that warms up. The order changes from round to round."""
    samples, order, randomness = defaultdict(list), list(contenders), random.Random(0)
    for _ in range(1 + rounds):
        randomness.shuffle(order)
        for name in order:
            samples[name].append(contenders[name]())
    return {name: each[1:] for name, each in samples.items()}


def spread(samples):
    return quantiles(samples, method="inclusive")[::2] if len(samples) > 1 else samples * 2


def figure(samples, unit):
    digits = 2 if median(samples) < 10 else 1 if median(samples) < 100 else 0
    text = f"{median(samples):.{digits}f} {unit}"
    return text + " ({:.{digits}f}-{:.{digits}f})".format(*spread(samples), digits=digits) * (
        len(samples) > 1
    )


def line(row):
    target = f"{'at least' if row.is_rate else 'at most'} {row.target:g}x" if row.target else ""
    verdict = (
        "**missed**"
        if row.target and not row.is_met
        else "parity"
        if row.is_parity
        else "met" * bool(row.target)
    )
    cells = (
        row.work,
        figure(row.ours, row.unit),
        row.beside,
        figure(row.theirs, row.unit),
        f"{row.ratio:.2f}x",
    )
    return f"| {' | '.join([*cells, target, verdict])} |"


def chart(rows):
    """The rows that have a rival, or memcpy or TCP, beside them."""
    rows = [
        row
        for row in rows
        if row.target and row.beside.startswith(("NIXL", "Moon", "LMCache", "memcpy", "raw"))
    ]
    parts = ['<rect width="100%" height="100%" fill="white"/>']
    for number, row in enumerate(rows):
        top, most = 16 + 62 * number, max(spread(row.ours)[1], spread(row.theirs)[1])
        better = "more" if row.is_rate else "less"
        parts.append(
            f'<text x="10" y="{top}" font-weight="bold">{row.work} ({better} is better)</text>'
        )
        for y, name, samples, colour in [
            (top + 7, "kvd", row.ours, "#1f6feb"),
            (top + 24, row.beside, row.theirs, "#aab"),
        ]:
            width, (low, high) = (
                420 * median(samples) / most,
                (110 + 420 * each / most for each in spread(samples)),
            )
            parts += [
                f'<text x="10" y="{y + 11}">{name}</text>',
                f'<rect x="110" y="{y}" width="{max(0, width):.0f}" height="14" fill="{colour}"/>',
                f'<path d="M{low:.0f} {y + 7}H{high:.0f}" stroke="black"/>',
                f'<text x="540" y="{y + 11}">{figure(samples, row.unit)}</text>',
            ]
    size = f'width="720" height="{62 * len(rows)}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
