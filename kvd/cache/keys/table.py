"""Chooses the hash table, and says what either must do."""

from typing import Protocol

from kvd_client.wire import AnyHashes

from ..entries import Ints
from .columns import KeyColumns


class KeyTable(Protocol):
    def __init__(self, keys: KeyColumns) -> None: ...

    def find(self, space: int, hashes: AnyHashes) -> Ints:
        """The row of each hash in the namespace of that number, or ABSENT."""

    def insert(self, rows: Ints) -> None:
        """The rows have their keys, which are not in the table yet."""

    def remove(self, rows: Ints) -> None:
        """The rows are in the table, and still have their keys."""

    def rows(self) -> list[int]:
        """All that are in the table, in no order."""

    def digests(self, rows: Ints) -> Ints:
        """63 bits that follow from each row's block hash, alike in every run."""

    @staticmethod
    def are_distinct(hashes: AnyHashes) -> bool: ...


def _choose() -> type[KeyTable]:
    try:
        from .native import NativeKeyTable
    except ImportError:
        from .plain import PlainKeyTable

        return PlainKeyTable
    return NativeKeyTable


KEY_TABLE = _choose()
