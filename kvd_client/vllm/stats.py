"""The connector's figures, in vLLM's own log and /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ..engine.trace import HandoffOutcome, Tier


class _CounterSpec(NamedTuple):
    meaning: str
    label: str | None = None
    first_values: tuple[str, ...] = ()  # of the label; these are exported from the start, as 0


# A figure's key is its name, or "name/label value".
_COUNTERS = {
    "hit_tokens": _CounterSpec("Tokens loaded through kvd", "source", tuple(Tier)),
    "failed_loads": _CounterSpec("Loads that failed or missed their deadline"),
    "trimmed_hits": _CounterSpec(
        "Hits not loaded because overdue copies held too many of the engine's blocks"
    ),
    "skipped_hits": _CounterSpec("Hits not loaded because computing them was cheaper"),
    "handoffs": _CounterSpec(
        "Tickets that decode requests presented", "outcome", (HandoffOutcome.HIT,)
    ),
}
_GAUGES = {
    "connected": "Whether the kvd daemon answered in the engine's last step",
    "held_blocks": "Engine blocks that kvd's copies hold",
}


@dataclass
class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        for key, value in other.data.items():
            self.data[key] = value if key in _GAUGES else self.data.get(key, 0) + value
        return self

    def reduce(self) -> dict[str, int | float]:
        return {f"kvd_{key.replace('/', '_')}": value for key, value in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class Tally:
    """Makes the `Stats` of each step, and remembers the gauges that it last reported."""

    def __init__(self) -> None:
        self._gauges: dict[str, int] = {}

    def take(self, counts: Counter[str], gauges: dict[str, int]) -> Stats | None:
        """Empties `counts`. Returns None if nothing has changed."""
        if not counts and gauges == self._gauges:
            return None
        increases = {key: amount for key, amount in counts.items() if amount}
        counts.clear()
        self._gauges = gauges
        return Stats(increases | gauges)


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, meaning in _GAUGES.items():
            self._metrics[name] = self._gauge_cls(
                f"vllm:kvd_{name}", meaning, self._labelnames, multiprocess_mode="mostrecent"
            )
        for name, spec in _COUNTERS.items():
            labels = list(self._labelnames)
            keys = [name]
            if spec.label:
                labels.append(spec.label)
                keys = [f"{name}/{value}" for value in spec.first_values]
            self._metrics[name] = self._counter_cls(f"vllm:kvd_{name}", spec.meaning, labels)
            for engine in self.per_engine_labelvalues:
                self.observe(dict.fromkeys(keys, 0), engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            name, _, value = key.partition("/")
            label_values = list(self.per_engine_labelvalues[engine_idx])
            if value:
                label_values.append(value)
            metric = self._metrics[name].labels(*label_values)
            if name in _GAUGES:
                metric.set(amount)
            else:
                metric.inc(amount)
