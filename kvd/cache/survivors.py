"""The entries of an earlier run, and which of them a pool can take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .table import Ints

Survivors = NDArray[Any]
"""Of the type `COLUMNS`. `space` is a place in a list of namespaces, and `parent` is a birth, or 0."""

COLUMNS = np.dtype(
    [(name, np.int64) for name in ("space", "offset", "size", "birth", "parent", "used", "record")]
    + [("checksum", np.uint64), ("hash", object), ("note", object)]
)


def apart(found: Survivors, pool_size: int) -> Survivors:
    """Those that lie in the pool and overlap no earlier one, in order of offset."""
    found = found[(found["offset"] <= pool_size - found["size"]) & (found["size"] > 0)]
    found = found[np.argsort(found["offset"], kind="stable")]
    reached = np.maximum.accumulate(found["offset"] + found["size"])
    clear: Survivors = found[found["offset"] >= np.concatenate([[0], reached])[:-1]]
    return clear


def parents(found: Survivors) -> Ints:
    """The place of each one's parent in `found`, or -1."""
    by_birth = np.argsort(found["birth"])
    places: Ints = by_birth[
        np.searchsorted(found["birth"][by_birth], found["parent"]).clip(max=len(found) - 1)
    ]
    return np.where(
        (found["birth"][places] == found["parent"]) & (found["parent"] < found["birth"]), places, -1
    )


def fit(found: Survivors, chunks: Sequence[tuple[int, int]]) -> tuple[Survivors, Ints]:
    """Keeps those that eviction would take last, and gives the offset that each must move to.

    Both are in order of offset, and entries move only towards the start, so they can be moved in that order.
    """
    ends = np.array([end for _, end in chunks] + [0])
    if (
        found["offset"] + found["size"] <= ends[ends[:-1].searchsorted(found["offset"], "right")]
    ).all():
        return found, found["offset"]
    found = found[found["size"] <= chunks[0][1]]
    found = found[np.lexsort((found["birth"], -_last_use_of_descendants(found)))]
    room = chunks[-1][1] - (len(chunks) - 1) * (
        int(found["size"].max(initial=1)) - 1
    )  # less what edges can waste
    found = found[found["size"].cumsum() <= room]
    found = found[np.argsort(found["offset"])]
    targets, position, chunk = [], 0, 0
    for size in found["size"].tolist():
        if position + size > chunks[chunk][1]:
            position, chunk = chunks[chunk][1], chunk + 1
        targets.append(position)
        position += size
    return found, np.array(targets, np.int64)


def _last_use_of_descendants(found: Survivors) -> Ints:
    used, above = found["used"].clip(min=0).tolist(), parents(found).tolist()
    for place in np.argsort(-found["birth"]).tolist():
        if (parent := above[place]) >= 0:
            used[parent] = max(used[parent], used[place])
    return np.array(used, np.int64)
