"""The status, in Prometheus's terms. Nothing is computed until a scrape asks."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from .. import histograms
from ..counters import MEANINGS


def registry(status: Callable[[], dict[str, Any]]) -> CollectorRegistry:
    result = CollectorRegistry()
    ProcessCollector(registry=result)
    result.register(_StatusCollector(status))
    return result


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        pool = status["pool"]
        build = GaugeMetricFamily(
            "kvd_build_info", "Version and host copy path", labels=["version", "copier"]
        )
        build.add_metric([status["version"], status["copier"]], 1)
        yield build
        yield GaugeMetricFamily(
            "kvd_pool_capacity_bytes", "Size of the pool", pool["capacity_bytes"]
        )
        yield GaugeMetricFamily(
            "kvd_pool_used_bytes", "Bytes in slots that are in use", pool["used_bytes"]
        )
        yield GaugeMetricFamily(
            "kvd_pool_pinned_bytes", "Bytes pinned by hits and peers", pool["pinned_bytes"]
        )
        yield GaugeMetricFamily("kvd_pool_entries", "Entries in the index", pool["entries"])
        yield GaugeMetricFamily(
            "kvd_pool_unsealed_entries", "Entries that a kill would lose", pool["unsealed"]
        )
        yield GaugeMetricFamily(
            "kvd_pool_quarantined_bytes",
            "Slots of failed transfers that UCX still has",
            pool["quarantined_bytes"],
        )
        yield GaugeMetricFamily("kvd_paused", "Whether `kvd pause` is in force", status["paused"])
        yield CounterMetricFamily("kvd_evictions", "Entries evicted", pool["evictions"])
        yield GaugeMetricFamily("kvd_clients", "Connected clients", status["clients"])
        yield GaugeMetricFamily("kvd_attachments", "Attached memories", len(status["attachments"]))
        yield GaugeMetricFamily("kvd_jobs", "Loads and stores under way", status["jobs"])
        yield GaugeMetricFamily(
            "kvd_transfers", "Transfers with peers under way", status["transfers"]
        )
        yield GaugeMetricFamily(
            "kvd_open_tickets", "Tickets that wait for their decoder", status["tickets"]
        )
        yield GaugeMetricFamily(
            "kvd_sharing_conflicts",
            "Pairs of engines of one model that cannot share",
            len(status["cannot_share"]),
        )
        curve = GaugeMetricFamily(
            "kvd_estimated_hit_ratio", "With a pool of this multiple of the size", labels=["factor"]
        )
        for point in status["capacity_curve"]:
            curve.add_metric([f"{point['factor']:g}"], point["hit_rate"])
        yield curve
        if disk := status["disk"]:
            yield GaugeMetricFamily(
                "kvd_disk_capacity_bytes", "Size of the disk tier", disk["capacity_bytes"]
            )
            yield GaugeMetricFamily(
                "kvd_disk_used_bytes", "Bytes in the disk tier's files", disk["used_bytes"]
            )
            yield GaugeMetricFamily("kvd_disk_entries", "Entries on the disk", disk["entries"])
            yield GaugeMetricFamily(
                "kvd_disk_queued_entries", "Entries that wait to be written", disk["queued"]
            )
        gpus = GaugeMetricFamily(
            "kvd_gpu_context_bytes", "GPU memory that the daemon takes", labels=["gpu"]
        )
        for gpu in status["gpus"]:
            gpus.add_metric([gpu["uuid"]], gpu["context_bytes"])
        yield gpus
        peers = GaugeMetricFamily(
            "kvd_peer_up", "Whether lookups ask this peer", labels=["peer", "state", "transport"]
        )
        for peer in status["peers"]:
            if peer["state"] != "self":
                peers.add_metric(
                    [peer["address"], peer["state"], peer["transport"]], int(peer["state"] == "up")
                )
        yield peers
        if directory := status["directory"]:
            yield GaugeMetricFamily(
                "kvd_directory_up", "Whether lookups ask the directory", directory["state"] == "up"
            )
            yield GaugeMetricFamily(
                "kvd_directory_members", "Daemons that it lists", directory["members"]
            )
        yield from _counters(status)
        yield from _histograms(status)


def _counters(status: dict[str, Any]) -> Iterator[Metric]:
    for name, meaning in MEANINGS.items():
        labels = list(filter(None, ["model" * meaning.by_model, meaning.label]))
        family = CounterMetricFamily(f"kvd_{name}", meaning.help, labels=labels)
        for model, counters in (
            status["models"] if meaning.by_model else {"": status["counters"]}
        ).items():
            for value, count in (counters[name] if meaning.label else {"": counters[name]}).items():
                family.add_metric(list(filter(None, [model, value])), count)
        yield family


def _histograms(status: dict[str, Any]) -> Iterator[Metric]:
    for name, meaning in histograms.MEANINGS.items():
        family = HistogramMetricFamily(
            f"kvd_{name}", meaning.help, labels=["path"] * any(meaning.paths)
        )
        for path, each in status["histograms"][name].items():
            family.add_metric([path] * bool(path), list(each["buckets"].items()), each["sum"])
        yield family
