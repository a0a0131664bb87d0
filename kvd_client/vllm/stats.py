"""The connector's figures, in vLLM's own log and /metrics."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

# A figure's key is its name, or "name/label value".
_COUNTERS = {
    "hit_tokens": ("Tokens loaded through kvd", "source", ("host", "disk", "peer")),
    "failed_loads": ("Loads that failed or missed their deadline", "", ("",)),
    "trimmed_hits": (
        "Hits cut short because copies held too many of the engine's blocks",
        "",
        ("",),
    ),
    "handoffs": ("Tickets that decode requests presented", "outcome", ("hit",)),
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
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._gauges: dict[str, int] = {}

    def take(self, **gauges: int) -> Stats | None:
        """None if nothing has changed."""
        if not self.counts and gauges == self._gauges:
            return None
        stats, self.counts, self._gauges = Stats({**+self.counts, **gauges}), Counter(), gauges
        return stats


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {}
        for name, meaning in _GAUGES.items():
            self._metrics[name] = self._gauge_cls(
                f"vllm:kvd_{name}", meaning, self._labelnames, multiprocess_mode="mostrecent"
            )
        for name, (meaning, label, values) in _COUNTERS.items():
            self._metrics[name] = self._counter_cls(
                f"vllm:kvd_{name}", meaning, [*self._labelnames, *filter(None, [label])]
            )
            for engine in self.per_engine_labelvalues:
                self.observe({f"{name}/{value}": 0 for value in values}, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            name, _, value = key.partition("/")
            metric = self._metrics[name].labels(
                *self.per_engine_labelvalues[engine_idx], *filter(None, [value])
            )
            metric.set(amount) if name in _GAUGES else metric.inc(amount)
