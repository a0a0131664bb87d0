"""`kvd replay`: a trace through the daemon's own cache core, beside LRU and the optimum."""

import heapq
import json
import math
from collections.abc import Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from kvd_client.layout import Namespace, Segment
from kvd_client.wire import Want

from ..cache.core import Cache
from ..cache.order import POLICIES
from ..errors import StartError

Trace = Sequence[list[bytes]]

_NAMESPACE = Namespace("trace", (Segment(1, 1, 1),), 1)


class _Line(msgspec.Struct):
    input_length: int
    hash_ids: list[int | str]


def run(path: Path, capacities: list[int] | None, block_tokens: int, *, as_json: bool) -> None:
    trace = read(path, block_tokens)
    total, distinct = sum(map(len, trace)), len({key for keys in trace for key in keys})
    if not total:
        raise StartError(f"{path} has no full block of {block_tokens} tokens; check --block-tokens")
    largest = max(1, round(distinct / 2, -int(math.log10(max(1, distinct / 2)))))
    rows = [
        {"capacity": capacity}
        | {policy: hits(trace, Cache([(0, capacity)], policy)) / total for policy in POLICIES}
        | {"optimum": optimum(trace, capacity) / total}
        for capacity in capacities or sorted({max(1, int(largest) >> shift) for shift in range(6)})
    ]
    if as_json:
        print(
            json.dumps(
                {
                    "requests": len(trace),
                    "blocks": total,
                    "distinct_blocks": distinct,
                    "hit_rates": rows,
                },
                indent=2,
            )
        )
        return
    print(
        f"{len(trace)} requests, {total} full blocks of {block_tokens} tokens, {distinct} distinct."
    )
    print("Share of blocks served as a leading run:")
    table = Table("capacity, blocks", "reuse (default)", "lru", "optimum", box=None)
    for row in rows:
        table.add_row(
            str(row["capacity"]), *(f"{row[name]:.1%}" for name in (*POLICIES, "optimum"))
        )
    Console().print(table)


def read(path: Path, block_tokens: int) -> Trace:
    """Mooncake's format: a JSON object a line, with an id for each prefix block. Only full blocks count."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise StartError(
            f"cannot read the trace {path} ({error}); give an uncompressed JSON Lines file"
        ) from None
    trace = []
    for number, text in enumerate(lines, 1):
        try:
            if text.strip():
                line = msgspec.json.decode(text, type=_Line)
                trace.append(
                    [
                        str(each).encode()
                        for each in line.hash_ids[: max(0, line.input_length) // block_tokens]
                    ]
                )
                if len(set(trace[-1])) < len(trace[-1]):
                    raise ValueError(
                        "a request repeats an id, but each must stand for a whole prefix"
                    )
        except (ValueError, msgspec.DecodeError) as error:
            raise StartError(
                f'{path}, line {number}: {error}. Write lines like {{"input_length": 1024, "hash_ids": [0, 1]}}'
            ) from None
    return trace


def hits(trace: Trace, cache: Cache) -> int:
    """Each request looks up, stores the rest, and lets go, as an engine's does."""
    total = 0
    for keys in trace:
        match = cache.match([Want(_NAMESPACE, keys)], [cache.find(_NAMESPACE, keys)])
        cache.unpin(match.runs[0])
        cache.end_store(cache.begin_store(_NAMESPACE, keys, None, 1), 1, written=True)
        total += match.tokens
    return total


def optimum(trace: Trace, capacity: int) -> int:
    """Knowing the future, evicts the block that is needed last, and a prefix's tail before its head."""
    upcoming: dict[bytes, int] = {}
    next_uses = []
    for number in reversed(range(len(trace))):
        next_uses.append([upcoming.get(key, len(trace)) for key in trace[number]])
        upcoming.update(dict.fromkeys(trace[number], number))
    total, cached = 0, dict[bytes, int]()
    heap: list[tuple[int, int, bytes]] = []
    for keys, uses in zip(trace, reversed(next_uses), strict=True):
        total += next((depth for depth, key in enumerate(keys) if key not in cached), len(keys))
        for depth, (key, use) in enumerate(zip(keys, uses, strict=True)):
            cached[key] = use
            heapq.heappush(heap, (-use, -depth, key))
        while len(cached) > capacity:
            use, _, key = heapq.heappop(heap)
            if cached.get(key) == -use:
                del cached[key]
    return total
