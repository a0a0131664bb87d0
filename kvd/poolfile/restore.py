"""Opens a pool file, and keeps what can be kept of it."""

import logging
from pathlib import Path

import numpy as np

from ..cache import survivors
from ..cache.core import Cache
from ..cache.order import POLICIES
from ..cache.table import Ints
from ..counters import Counters
from ..devices.pool import Pool, no_memory, require_room
from ..units import format_size
from .file import BLOCKS_AT, PoolFile
from .ledger import Ledger

log = logging.getLogger(__name__)


def restore(
    path: Path, pool_size: int, epoch: str, counters: Counters, policy: str = POLICIES[0]
) -> tuple[Pool, Cache]:
    file = PoolFile(path)
    if not file.in_memory:
        log.warning(
            "%s is not on tmpfs or hugetlbfs: stores will wear its disk, and a GPU cannot pin it",
            path,
        )
    require_room(pool_size, file.memory_needed(pool_size))
    try:
        return _restore(file, pool_size, epoch, counters, Cache(Pool.chunks_of(pool_size), policy))
    except OSError as error:
        raise no_memory(pool_size, error) from None


def _restore(
    file: PoolFile, pool_size: int, epoch: str, counters: Counters, cache: Cache
) -> tuple[Pool, Cache]:
    old = file.read_header(epoch)
    if old:
        file.trim(old)
    ledger = old and Ledger(file, old, cache)
    contents = ledger.read() if ledger else None
    pool = Pool(pool_size, file.map_blocks(pool_size), BLOCKS_AT, file.fd)
    namespaces, kept = [], np.zeros(0, survivors.COLUMNS)
    if old and contents:
        namespaces, found = contents.namespaces, survivors.apart(contents.entries, old.pool_size)
        if damaged := contents.damaged + len(contents.entries) - len(found):
            counters.add("damaged_entries", damaged)
            log.warning("dropped %d torn or damaged records of %s", damaged, file.path)
        kept, targets = survivors.fit(found, pool.chunks)
        if old.pool_size != pool_size or not np.array_equal(targets, found["offset"]):
            _move(
                kept,
                targets,
                memoryview(file.map_blocks(max(old.pool_size, pool_size)))[BLOCKS_AT:],
            )
            sizes = format_size(old.pool_size), format_size(pool_size)
            log.warning(
                "the pool changes from %s to %s, and keeps %d of %d entries",
                *sizes,
                len(kept),
                len(found),
            )
            ledger = contents = None
        log.info("restored %d entries from %s", len(kept), file.path)
    ledger = ledger or Ledger(file, file.begin(pool_size, epoch), cache)
    ledger.take_over(contents, cache.restore(namespaces, kept))
    cache.witnesses.append(ledger)
    return pool, cache


def _move(kept: survivors.Survivors, targets: Ints, blocks: memoryview) -> None:
    """A target may be the slot of an entry that still has its record. Its checksum tells, should this be cut off."""
    moving = kept["offset"] != targets
    for (source, size), target in zip(
        kept[moving][["offset", "size"]].tolist(), targets[moving].tolist(), strict=True
    ):
        blocks[target : target + size] = blocks[source : source + size]
    kept["offset"] = targets
