"""Numbers the namespaces that have entries, so that a key can name one in four bytes."""

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace

from ..entries import extended


@dataclass(eq=False, slots=True)
class Space:
    namespace: Namespace
    number: int  # It is given to another namespace when this one has no entry left.
    entries: int = 0


class Spaces:
    def __init__(self) -> None:
        self.by_namespace: dict[Namespace, Space] = {}
        self.by_number: dict[int, Space] = {}
        self.tags = np.zeros(1, np.int64)  # by number, 63 bits of a hash of the namespace
        self._free_numbers: list[int] = []

    def add_entries(self, namespace: Namespace, count: int) -> int:
        """Return the namespace's number. `count` is positive."""
        space = self.by_namespace.get(namespace) or self._open(namespace)
        space.entries += count
        return space.number

    def remove_entries(self, number: int, count: int) -> None:
        space = self.by_number[number]
        space.entries -= count
        if not space.entries:
            del self.by_number[number]
            del self.by_namespace[space.namespace]
            self._free_numbers.append(number)

    def _open(self, namespace: Namespace) -> Space:
        number = self._free_numbers.pop() if self._free_numbers else len(self.by_number)
        if number == len(self.tags):
            self.tags = extended(self.tags, len(self.tags))
        prefix = f"{namespace.name} {namespace.group}".encode()
        self.tags[number] = xxh3_64_intdigest(prefix + namespace.salt) >> 1
        space = Space(namespace, number)
        self.by_number[number] = space
        self.by_namespace[namespace] = space
        return space
