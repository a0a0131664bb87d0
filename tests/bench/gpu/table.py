"""Which measurements are compared with which, and the targets."""

from statistics import median
from typing import NamedTuple

from .. import report
from .contenders import CONTENDERS
from .results import Kind, Status

OFFLOADING = ("offload", "offload-sync", "offload-simple")
CACHES = (*OFFLOADING, "lmcache")
HIT_TARGET = 1.0
THROUGHPUT_TARGET = 0.99


class Baseline(NamedTuple):
    contender: str
    target: float | None = None
    kind: Kind | None = None  # if it is not the comparison's
    title: str | None = None  # if it is not the contender's


class Comparison(NamedTuple):
    work: str
    unit: str
    contender: str
    kind: Kind
    baselines: list[Baseline]


def _comparisons():
    caches = [Baseline(name) for name in CACHES]
    baselines = [
        *(Baseline(name, HIT_TARGET) for name in OFFLOADING),
        Baseline("lmcache"),
        Baseline("kvd", kind=Kind.LOCAL_HIT, title="a local hit"),
        Baseline("none", title="no connector (a miss)"),
    ]
    yield Comparison("TTFT on a hit of {} tokens", "ms", "kvd", Kind.HIT, baselines)

    baselines = [Baseline("none", THROUGHPUT_TARGET), *caches]
    work = "No hits: prefill, prompts of {} tokens"
    yield Comparison(work, "tokens/s", "kvd", Kind.PREFILL_RATE, baselines)
    work = "No hits: decode, {} requests"
    yield Comparison(work, "tokens/s", "kvd", Kind.DECODE_RATE, baselines)

    baselines = [
        Baseline("kvd", kind=Kind.DECODE_BESIDE_LOCAL_HITS, title="no copies"),
        Baseline("none", kind=Kind.DECODE_BESIDE_LOCAL_HITS, title="no connector, no copies"),
        *caches,
    ]
    work = "A decode step during loads of {} tokens"
    yield Comparison(work, "ms", "kvd", Kind.DECODE_BESIDE_LOADS, baselines)
    yield Comparison("Loaded meanwhile", "GB/s", "kvd", Kind.LOAD_RATE, caches)

    for path, where in [("node", "on one node"), ("tcp", "over TCP")]:
        baselines = [Baseline(f"nixl-{path}", title="NIXL")]
        work = f"Hand-off of {{}} tokens {where}"
        yield Comparison(work, "ms", f"kvd-{path}", Kind.HANDOFF, baselines)
        work = f"Prefill and hand-off of {{}} tokens {where}"
        yield Comparison(work, "ms", f"kvd-{path}", Kind.PREFILL_AND_HANDOFF, baselines)


def rows(results):
    """A row for each pair that has been measured. A figure of kvd's with no pair has its own."""
    for comparison in _comparisons():
        for size, ours in results.samples(comparison.contender, comparison.kind).items():
            alone = report.Row(comparison.work.format(size), comparison.unit, ours, "", [])
            pairs = []
            for baseline in comparison.baselines:
                theirs = results.samples(baseline.contender, baseline.kind or comparison.kind)
                if size in theirs:
                    title = baseline.title or CONTENDERS[baseline.contender].title
                    pair = alone._replace(beside=title, theirs=theirs[size], target=baseline.target)
                    pairs.append(pair)
            yield from pairs or [alone]


def as_data(row):
    data = {"work": row.work, "unit": row.unit, "kvd": _summary(row.ours)}
    if row.theirs:
        data |= {"beside": row.beside, "theirs": _summary(row.theirs), "ratio": row.ratio}
    if row.target:
        data |= {"target": row.target, "met": row.is_met, "parity": row.is_parity}
    return data


def _summary(samples):
    return {"median": median(samples), "quartiles": report.spread(samples)}


def _line(row):
    if row.theirs:
        return report.line(row)
    return f"| {row.work} | {report.figure(row.ours, row.unit)} | | | | | |"


def text(results):
    conditions = results.conditions
    workload = conditions["workload"]
    lines = [
        f"{conditions['device']}, vLLM {conditions['vllm']}, torch {conditions['torch']}.",
        f"Random weights in {workload['name']}, {workload['layers']} layers. "
        f"Medians and quartiles of {conditions['rounds']} rounds.",
        "",
        report.HEAD,
        *map(_line, rows(results)),
        "",
    ]
    for contender, outcomes in results.outcomes.items():
        parts_by_note = {}
        for part, outcome in outcomes.items():
            if outcome.status is not Status.DONE:
                parts_by_note.setdefault(f"{outcome.status}: {outcome.reason}", []).append(part)
        for note, parts in parts_by_note.items():
            lines.append(f"{contender} ({', '.join(parts)}) {note}")
    return "\n".join(lines).rstrip() + "\n"
