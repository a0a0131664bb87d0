"""From a benchmark's timings to its figures."""

from statistics import median
from typing import Any


def summary(
    pairs: list[tuple[float, float]], baseline_name: str, nbytes: int | None
) -> dict[str, Any]:
    """`pairs` are each round's seconds for kvd and its baseline. Rates if there are `nbytes`, else latencies."""
    figures = [
        [nbytes / seconds / 1e9 if nbytes else seconds * 1e6 for seconds in pair] for pair in pairs
    ]
    ratios = [ours / baseline for ours, baseline in figures]
    return {
        "unit": "GB/s" if nbytes else "us",
        "kvd": median(ours for ours, _ in figures),
        "baseline": median(baseline for _, baseline in figures),
        "baseline_name": baseline_name,
        "ratio": median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
    }


def cells(figures: dict[str, Any]) -> list[str]:
    unit = figures["unit"]
    unit, scale = ("ms", 1000) if unit == "us" and figures["baseline"] > 10_000 else (unit, 1)
    ours, baseline = (
        f"{figures[key] / scale:.{2 if unit == 'GB/s' else 0}f} {unit}"
        for key in ("kvd", "baseline")
    )
    spread = "{:.2f}-{:.2f}".format(*figures["ratio_range"])
    return [ours, baseline, figures["baseline_name"], f"{figures['ratio']:.2f}x", spread]
