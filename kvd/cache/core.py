"""The life of an entry: reserved, written, pinned, and dropped.

Invariants:
- An entry is READY only when every cell has been written, and it is never written again.
- No two running writes share a cell.
- Pins cover at most `PIN_SHARE` of the pool, so that stores go on however many hits wait.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvd_client.layout import Namespace
from kvd_client.wire import Want

from . import boundary
from .index import Index
from .order import POLICIES
from .table import ABSENT, Ints, State

PIN_SHARE = 0.9
LENDING_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive blocks of one group, from block number `first`."""

    namespace: Namespace
    first: int
    entries: Ints
    lent: bool = False  # to a peer


@dataclass(frozen=True, slots=True)
class Match:
    tokens: int
    runs: list[Run]
    arriving: int
    reason: str  # why it is not longer


@dataclass(frozen=True, slots=True)
class Reservation:
    """Write `entries`, which are the blocks at `positions`. Then release `held`."""

    positions: Ints
    entries: Ints
    held: Ints
    dropped: int
    reason: str


@dataclass(slots=True)
class _Cells:
    """Bit masks over the cells of a WRITING entry."""

    unwritten: int
    writing: int = 0
    begun: bool = False


class Cache(Index):
    def __init__(self, chunks: Sequence[tuple[int, int]], policy: str = POLICIES[0]) -> None:
        super().__init__(chunks, policy)
        self.pinned_bytes = self._lent_bytes = 0
        self._pin_limit = int(self.slabs.capacity * PIN_SHARE)
        self._cells: dict[int, _Cells] = {}

    @property
    def pin_room(self) -> int:
        return self._pin_limit - self.pinned_bytes

    @property
    def lending_room(self) -> int:
        return max(0, int(self.slabs.capacity * LENDING_SHARE) - self._lent_bytes)

    def missing(self, entries: Ints) -> NDArray[np.bool_]:
        return self.table.state[entries] < State.ARRIVING

    def vacant(self, entries: Ints) -> NDArray[np.bool_]:
        """Missing, and with nobody writing it or waiting for it."""
        vacant: NDArray[np.bool_] = self.missing(entries) & (self.table.refs[entries] == 0)
        return vacant

    def affordable(
        self, wants: Sequence[Want], found: Sequence[Ints], lacking: Sequence[NDArray[np.bool_]]
    ) -> int:
        """The tokens of the longest hit that needs no lacking block and fits in the room for pins."""
        room = self.pin_room
        if sum(len(want.hashes) * want.namespace.entry_bytes for want in wants) <= room:
            return boundary.longest(wants, lacking)
        costs = [
            np.where(
                lacks,
                room + 1,
                (self.table.pins[entries] == 0) * min(want.namespace.entry_bytes, room + 1),
            )
            for want, entries, lacks in zip(wants, found, lacking, strict=True)
        ]
        return boundary.longest(wants, costs, room)

    def match(self, wants: Sequence[Want], found: Sequence[Ints]) -> Match:
        """Pins the longest hit. `found` is what `find` gives for each want."""
        lacking = [self.missing(entries) for entries in found]
        tokens = self.affordable(wants, found, lacking)
        runs = []
        for want, entries in zip(wants, found, strict=True):
            blocks = boundary.needed(want, tokens)
            runs.append(Run(want.namespace, blocks.start, entries[blocks]))
            self.pin(runs[-1])
        arriving = self.note_hit(runs)
        reason = ""
        if tokens < boundary.whole(wants):
            reason = "pin_limit" if tokens < boundary.longest(wants, lacking) else "absent"
        return Match(tokens, runs, arriving, reason)

    def note_hit(self, runs: Sequence[Run]) -> int:
        """Counts a request, and a reuse of its pinned entries. Returns how many are not there yet."""
        self.order.tick()
        ready = [run.entries[self.table.state[run.entries] == State.READY] for run in runs]
        for entries in filter(len, ready):  # the others were counted when they were inserted
            self.order.hit(entries)
        return sum(len(run.entries) for run in runs) - sum(map(len, ready))

    def find_handed_off(self, wants: Sequence[Want]) -> list[Run]:
        parts = [(want, boundary.handed_off(want)) for want in wants]
        return [
            Run(want.namespace, part.start, self.find(want.namespace, want.hashes[part]))
            for want, part in parts
        ]

    def can_pin(self, runs: Sequence[Run]) -> bool:
        """Absent blocks count too."""
        unpinned = (
            int(np.count_nonzero(self.table.pins[run.entries] == 0)) * run.namespace.entry_bytes
            for run in runs
        )
        return sum(unpinned) <= self.pin_room

    def promise(self, wants: Sequence[Want]) -> list[Run]:
        """Pins all that a ticket covers, with WRITING entries for what is yet to be stored; or nothing."""
        if not self.can_pin(runs := self.find_handed_off(wants)):
            return []
        held = [
            run.entries[run.entries != ABSENT] for run in runs
        ]  # or one group could evict another
        for entries in held:
            self.hold(entries)
        for want in wants:
            hashes = want.hashes[boundary.handed_off(want)]
            held.append(
                self._reserve(want.namespace, hashes, None, State.WRITING, not want.window)[2]
            )
        runs = self.find_handed_off(wants)
        if whole := all(run.entries.all() for run in runs):
            for run in runs:
                self.pin(run)
        for entries in held:
            self.release(entries)
        self.drop_unwritten(runs)
        return runs if whole else []

    def drop_unwritten(self, runs: Sequence[Run]) -> None:
        """Gives back the slots that were promised, if no store has begun on them and nobody waits."""
        for run in runs:
            vacant = run.entries[self.vacant(run.entries)]
            self.drop(
                vacant[
                    [
                        each in self._cells and not self._cells[each].begun
                        for each in vacant.tolist()
                    ]
                ]
            )

    def pin(self, run: Run) -> None:
        self._count_pins(run, 1)
        self.hold(run.entries)

    def unpin(self, run: Run) -> None:
        self._count_pins(run, -1)
        self.release(run.entries)

    def begin_store(
        self,
        namespace: Namespace,
        hashes: Sequence[bytes],
        parent: bytes | None,
        cells: int,
        *,
        chained: bool = True,
        turn: tuple[int, int] = (0, 1),
    ) -> Reservation:
        """Reserves `cells` of each block that still needs them, and whose position is in this writer's turn."""
        entries, _, held, reason = self._reserve(namespace, hashes, parent, State.WRITING, chained)
        positions = []
        unfinished = np.flatnonzero(self.table.state[entries] == State.WRITING)
        unfinished = unfinished[unfinished % turn[1] == turn[0]]
        for position, entry in zip(unfinished.tolist(), entries[unfinished].tolist(), strict=True):
            progress = self._cells[entry]
            if cells & progress.unwritten and not cells & progress.writing:
                progress.unwritten |= cells
                progress.writing |= cells
                progress.begun = True
                positions.append(position)
        chosen = np.array(positions, np.int64)
        return Reservation(
            chosen, entries[chosen], held, len(entries) - int(np.count_nonzero(entries)), reason
        )

    def end_store(self, reservation: Reservation, cells: int, *, written: bool) -> Ints:
        """Returns the entries that became READY. The others wait for other ranks, or for eviction."""
        ready, spoilt = [], []
        for entry in reservation.entries.tolist():
            if not (progress := self._cells.get(entry)):  # purged meanwhile
                continue
            progress.writing &= ~cells
            if written:
                progress.unwritten &= ~cells
            if not progress.unwritten:
                del self._cells[entry]
                ready.append(entry)
            elif not written and not progress.writing:
                spoilt.append(entry)
        self.drop(np.array(spoilt, np.int64))
        entries = np.array(ready, np.int64)
        self.table.state[entries] = State.READY
        self._show(entries)
        self.release(reservation.held)
        return entries

    def begin_pull(
        self, namespace: Namespace, hashes: Sequence[bytes], *, chained: bool = True
    ) -> Reservation:
        """Reserves the vacant blocks. Each ends with `arrive` or `drop`."""
        if self._cells:
            found = self.find(namespace, hashes)
            self.drop(found[self.vacant(found) & (found != ABSENT)])
        entries, new, held, reason = self._reserve(namespace, hashes, None, State.ARRIVING, chained)
        return Reservation(
            new, entries[new], held, len(entries) - int(np.count_nonzero(entries)), reason
        )

    def arrive(self, entries: Ints, checksums: Sequence[int] | NDArray[np.uint64]) -> None:
        arrived = entries[self.table.state[entries] == State.ARRIVING]
        self.table.state[arrived] = State.READY
        self._show(arrived)
        self.seal(entries, checksums)

    def annotate(self, entries: Ints, notes: Sequence[bytes | None]) -> None:
        """Before they are sealed, if the notes are to outlive the daemon."""
        alive = self.table.state[entries] > State.DROPPED
        self.table.note[entries[alive]] = np.fromiter(notes, object, len(entries))[alive]
        self._show(entries[self.table.state[entries] == State.READY])

    def seal(self, entries: Ints, checksums: Sequence[int] | NDArray[np.uint64]) -> None:
        """Passes over those that have been dropped."""
        alive = self.table.state[entries] == State.READY
        self.table.checksum[entries[alive]] = np.asarray(checksums, np.uint64)[alive]
        self.table.sealed[entries[alive]] = True
        for witness in self.witnesses:
            witness.sealed(entries[alive])

    def drop_if(self, entries: Ints, state: int) -> None:
        self.drop(entries[self.table.state[entries] == state])

    def check_integrity(self) -> None:
        super().check_integrity()
        table = self.table
        assert (table.pins >= 0).all() and (table.pins <= table.refs).all()
        assert self.pinned_bytes == table.size[table.pins > 0].sum() <= self._pin_limit
        assert self._lent_bytes == table.size[table.lent > 0].sum()
        assert sorted(self._cells) == np.flatnonzero(table.state == State.WRITING).tolist()

    def _count_pins(self, run: Run, step: int) -> None:
        self.pinned_bytes += _add(self.table.pins, run, step)
        if run.lent:
            self._lent_bytes += _add(self.table.lent, run, step)

    def _unlist(self, entries: Ints) -> None:
        for entry in entries[self.table.state[entries] == State.WRITING].tolist():
            del self._cells[entry]
        super()._unlist(entries)

    def _show(self, entries: Ints) -> None:
        for witness in self.witnesses:
            witness.visible(entries)

    def _reserve(
        self,
        namespace: Namespace,
        hashes: Sequence[bytes],
        parent: bytes | None,
        state: int,
        chained: bool,
    ) -> tuple[Ints, Ints, Ints, str]:
        """The blocks' entries, the positions of the new ones, all that is now held, and why any are left out."""
        chain = self.find(namespace, [parent or b"", *hashes])
        entries = chain[1:]
        self.hold(chain[chain != ABSENT])  # or making room could evict this very prefix
        # No lookup can reach the blocks behind a missing parent, so they may not displace anything.
        orphaned = chained and parent is not None and chain[0] == ABSENT
        absent = np.flatnonzero(entries == ABSENT)
        newborn = self.insert(
            namespace, [hashes[at] for at in absent.tolist()], state, evict=not orphaned
        )
        new = absent[: len(newborn)]
        entries[new] = newborn
        if chained:
            self.link(newborn, chain[new])
        if state == State.WRITING:
            every_cell = (1 << sum(segment.cells for segment in namespace.segments)) - 1
            self._cells.update((entry, _Cells(every_cell)) for entry in newborn.tolist())
        reason = ""
        if len(new) < len(absent):
            too_large = namespace.entry_bytes > self.slabs.largest
            reason = "too_large" if too_large else "no_parent" if orphaned else "no_room"
        return entries, new, chain[chain != ABSENT], reason


def _add(counts: NDArray[np.int32], run: Run, step: int) -> int:
    """Returns the change in the bytes whose count is above zero."""
    before = counts[run.entries]
    counts[run.entries] = after = before + step
    return (
        step
        * (len(after) - int(np.count_nonzero(before if step > 0 else after)))
        * run.namespace.entry_bytes
    )
