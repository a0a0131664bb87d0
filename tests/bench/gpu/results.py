"""What a run found, as it is kept in results.json."""

from enum import StrEnum
from typing import Any

import msgspec


class Kind(StrEnum):
    HIT = "hit"  # with no connector, the recomputation that a hit would have saved
    LOCAL_HIT = "local_hit"
    PREFILL_RATE = "prefill_rate"
    DECODE_RATE = "decode_rate"
    DECODE_BESIDE_LOADS = "decode_beside_loads"
    DECODE_BESIDE_LOCAL_HITS = "decode_beside_local_hits"
    LOAD_RATE = "load_rate"
    HANDOFF = "handoff"
    PREFILL_AND_HANDOFF = "prefill_and_handoff"


class Status(StrEnum):
    DONE = "done"
    FAILED = "failed"
    NOT_RUN = "not run"


class Measurement(msgspec.Struct):
    kind: Kind
    size: int  # tokens in a prompt, or requests in a batch
    samples: list[float]
    problems: list[str]  # failed checks


class Outcome(msgspec.Struct):
    """Of one part, for one contender."""

    status: Status
    reason: str | None = None
    measurements: list[Measurement] = []


class Results(msgspec.Struct):
    conditions: dict[str, Any]  # results can be compared only if these are equal
    outcomes: dict[str, dict[str, Outcome]] = {}  # by contender, then by part
    rows: list[dict[str, Any]] = []  # the table

    @classmethod
    def read(cls, path):
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path):
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)

    def record(self, contender, part, outcome):
        self.outcomes.setdefault(contender, {})[part] = outcome

    def samples(self, contender, kind):
        """By size. Timings count only if their part ran to its end and passed every check."""
        return {
            measurement.size: measurement.samples
            for outcome in self.outcomes.get(contender, {}).values()
            for measurement in outcome.measurements
            if outcome.status is Status.DONE and measurement.kind is kind
        }
