"""Turns a benchmark's timings into the figures that it reports."""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple, TypedDict

_SHOW_AS_MILLISECONDS_ABOVE = 10_000  # microseconds


class Timing(NamedTuple):
    """The seconds that kvd and its baseline took in one round."""

    kvd: float
    baseline: float


class Summary(TypedDict):
    """The medians over all rounds, as they appear in the JSON report."""

    unit: str
    kvd: float
    baseline: float
    baseline_name: str
    ratio: float
    ratio_range: list[float]


def summarize(timings: Iterable[Timing], baseline_name: str, nbytes: int | None) -> Summary:
    """Report throughput if each round moved `nbytes`, and latency if that is None."""

    def figure(seconds: float) -> float:
        return nbytes / seconds / 1e9 if nbytes else seconds * 1e6

    rounds = list(timings)
    ratios = [figure(timing.kvd) / figure(timing.baseline) for timing in rounds]
    return Summary(
        unit="GB/s" if nbytes else "us",
        kvd=median(figure(timing.kvd) for timing in rounds),
        baseline=median(figure(timing.baseline) for timing in rounds),
        baseline_name=baseline_name,
        ratio=median(ratios),
        ratio_range=[min(ratios), max(ratios)],
    )


def table_cells(summary: Summary) -> list[str]:
    """Return kvd's figure, the baseline's figure and name, the ratio, and the ratio's range."""

    def with_unit(figure: float) -> str:
        if summary["unit"] == "GB/s":
            return f"{figure:.2f} GB/s"
        if summary["baseline"] > _SHOW_AS_MILLISECONDS_ABOVE:
            return f"{figure / 1000:.0f} ms"
        return f"{figure:.0f} us"

    lowest, highest = summary["ratio_range"]
    return [
        with_unit(summary["kvd"]),
        with_unit(summary["baseline"]),
        summary["baseline_name"],
        f"{summary['ratio']:.2f}x",
        f"{lowest:.2f}-{highest:.2f}",
    ]
