"""Each entry's key: the number of its namespace, and its block hash."""

import numpy as np

from kvd_client.wire import AnyHashes

from ..entries import Ints, extended
from .cells import CELL_BYTES, LONG, cells_of


class KeyColumns:
    """A row keeps its key until it is given another, also after its entry has gone."""

    def __init__(self) -> None:
        self.space = np.zeros(1, np.int32)
        self.cell = np.zeros((1, CELL_BYTES), np.uint8)
        self.length = np.zeros(1, np.uint8)
        self._long_hashes: dict[int, bytes] = {}  # by row

    def grow(self, extra_rows: int) -> None:
        self.space = extended(self.space, extra_rows)
        self.cell = extended(self.cell, extra_rows)
        self.length = extended(self.length, extra_rows)

    def set(self, rows: Ints, spaces: int | Ints, hashes: AnyHashes) -> None:
        if self._long_hashes:
            for row in rows[self.length[rows] == LONG].tolist():
                del self._long_hashes[row]
        data, width, lengths = cells_of(hashes)
        cells = np.frombuffer(data, np.uint8).reshape(len(rows), width)
        if width < CELL_BYTES:
            cells = np.pad(cells, [(0, 0), (0, CELL_BYTES - width)])
        self.space[rows] = spaces
        self.cell[rows] = cells
        self.length[rows] = np.frombuffer(lengths, np.uint8)
        if LONG in lengths:
            for position in np.flatnonzero(self.length[rows] == LONG).tolist():
                self._long_hashes[rows.item(position)] = hashes[position]

    def hashes(self, rows: Ints) -> list[bytes]:
        cells: list[bytes] = self.cell.view(f"V{CELL_BYTES}")[rows, 0].tolist()
        lengths = self.length[rows]
        unusual = np.flatnonzero(lengths != CELL_BYTES)
        for position, length in zip(unusual.tolist(), lengths[unusual].tolist(), strict=True):
            if length == LONG:
                cells[position] = self._long_hashes[rows.item(position)]
            else:
                cells[position] = cells[position][:length]
        return cells
