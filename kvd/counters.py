"""What has happened since the start. `kvd status` and /metrics both show these."""

import time
from collections import Counter
from typing import Any, Literal, NamedTuple

from kvd_client.wire import Found

from . import histograms

Name = Literal[
    "lookups",
    "lookup_tokens",
    "hit_tokens",
    "missed_tokens",
    "stored_blocks",
    "dropped_blocks",
    "copied_bytes",
    "expired_pins",
    "refusals",
    "failed_transfers",
    "checksum_failures",
    "damaged_entries",
    "failed_handshakes",
    "peer_requests",
    "directory_requests",
    "disk_errors",
    "disk_skipped_entries",
    "tickets",
    "handoffs",
]
OTHER_MODEL = "other"
_MOST_MODELS = 32
_MOST_NAMESPACES = 4096


class Meaning(NamedTuple):
    help: str
    label: str = ""
    values: tuple[str, ...] = ("",)  # reported from the start, at zero
    by_model: bool = False


MEANINGS: dict[Name, Meaning] = {
    "lookups": Meaning("Lookups answered", by_model=True),
    "lookup_tokens": Meaning("Tokens looked up", by_model=True),
    "hit_tokens": Meaning("Tokens found", "tier", ("host", "disk", "peer"), by_model=True),
    "missed_tokens": Meaning(
        "Tokens not found",
        "reason",
        ("absent", "pin_limit", "no_room", "peer_timeout", "paused"),
        by_model=True,
    ),
    "stored_blocks": Meaning("Blocks that stores made visible", by_model=True),
    "dropped_blocks": Meaning(
        "Blocks that stores left out",
        "reason",
        ("no_room", "no_parent", "too_large", "paused"),
        by_model=True,
    ),
    "copied_bytes": Meaning("Bytes moved", "path", histograms.PATHS),
    "expired_pins": Meaning("Hits and offers to peers whose lease ran out"),
    "refusals": Meaning(
        "Requests refused or failed", "code", ("bad_request", "expired", "transfer", "overloaded")
    ),
    "failed_transfers": Meaning(
        "Transfers between peers that ended early", "path", ("pull", "serve")
    ),
    "checksum_failures": Meaning("Entries from peers that were dropped for a wrong checksum"),
    "damaged_entries": Meaning(
        "Entries and records of the pool file that were dropped as torn or damaged"
    ),
    "failed_handshakes": Meaning("Incoming connections without the cluster secret"),
    "peer_requests": Meaning("Requests sent to peers", "kind", ("find", "pull", "release")),
    "directory_requests": Meaning(
        "Requests sent to the directory", "kind", ("read", "write", "beat")
    ),
    "disk_errors": Meaning(
        "Faults of the disk tier",
        "kind",
        ("read", "write", "checksum", "truncated", "index", "timeout"),
    ),
    "disk_skipped_entries": Meaning("Entries not written because the disk was behind, or failing"),
    "tickets": Meaning(
        "Tickets of this node's prefill engines",
        "outcome",
        ("issued", "redeemed", "declined", "expired", "no_room", "paused", "draining"),
    ),
    "handoffs": Meaning(
        "Tickets that this node's decode engines presented",
        "outcome",
        (
            *(
                "local",
                "pulled",
                "failed",
                "malformed",
                "unknown_ticket",
                "wrong_prompt",
                "unknown_peer",
            ),
            *("peer_timeout", "evicted", "no_room", "paused"),
        ),
    ),
}


Counts = dict[Name, Counter[str]]


class Counters:
    def __init__(self) -> None:
        self._counts = _zeros(by_model=False) | _zeros(by_model=True)
        self._models: dict[str, Counts] = {OTHER_MODEL: _zeros(by_model=True)}
        self._by_namespace: dict[str, Counts] = {}
        self._histograms = histograms.make()

    def name_model(self, namespace: str, model: str) -> None:
        if model not in self._models and len(self._models) <= _MOST_MODELS:
            self._models[model] = _zeros(by_model=True)
        if len(self._by_namespace) >= _MOST_NAMESPACES:
            del self._by_namespace[next(iter(self._by_namespace))]
        self._by_namespace[namespace] = self._models.get(model, self._models[OTHER_MODEL])

    def add(
        self, name: Name, amount: int = 1, label: str = "", namespace: str | None = None
    ) -> None:
        if amount:
            self._counts[name][label] += amount
            if namespace is not None:
                (self._by_namespace.get(namespace) or self._models[OTHER_MODEL])[name][label] += (
                    amount
                )

    def observe(self, name: histograms.Name, value: float, path: str = "", count: int = 1) -> None:
        self._histograms[name][path].observe(value, count)

    def copied(self, path: str, nbytes: int, start: float) -> None:
        self.add("copied_bytes", nbytes, path)
        self.timed(path, nbytes, start)

    def timed(self, path: str, nbytes: int, start: float) -> None:
        """`start` is on the monotonic clock."""
        if nbytes:
            self.observe("copy_bytes", nbytes, path)
            self.observe("copy_seconds", time.monotonic() - start, path)

    def looked_up(self, namespace: str, asked: int, found: Found) -> None:
        disk = min(found.disk_tokens, found.tokens - found.peer_tokens)
        self.add("lookups", 1, "", namespace)
        self.add("lookup_tokens", asked, "", namespace)
        self.add("hit_tokens", found.tokens - found.peer_tokens - disk, "host", namespace)
        self.add("hit_tokens", disk, "disk", namespace)
        self.add("hit_tokens", found.peer_tokens, "peer", namespace)
        self.add("missed_tokens", asked - found.tokens, found.reason, namespace)

    def count(self, name: Name, label: str = "") -> int:
        return self._counts[name][label]

    def snapshot(self) -> dict[str, Any]:
        return {
            "counters": _plain(self._counts),
            "models": {model: _plain(counts) for model, counts in self._models.items()},
            "histograms": {
                name: {path: each.snapshot() for path, each in paths.items()}
                for name, paths in self._histograms.items()
            },
        }


def _zeros(*, by_model: bool) -> Counts:
    return {
        name: Counter(dict.fromkeys(each.values, 0))
        for name, each in MEANINGS.items()
        if each.by_model == by_model
    }


def _plain(counts: Counts) -> dict[str, int | dict[str, int]]:
    return {name: dict(each) if MEANINGS[name].label else each[""] for name, each in counts.items()}
