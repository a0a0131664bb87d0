"""O_DIRECT takes only aligned memory. Slots usually are aligned; the others go through a buffer."""

import mmap
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .records import ALIGN, padded


class Bounce(NamedTuple):
    whole: memoryview
    entries: list[memoryview]  # the part that each entry takes, without its padding


def are_aligned(offsets: list[int], size: int) -> bool:
    return not size % ALIGN and not any(offset % ALIGN for offset in offsets)


def slots(memory: memoryview, offsets: Iterable[int], size: int) -> list[memoryview]:
    return [memory[offset : offset + size] for offset in offsets]


def bounce(count: int, size: int) -> Bounce:
    """Zeroed memory for `count` padded entries."""
    whole = memoryview(mmap.mmap(-1, count * padded(size)))
    return Bounce(whole, slots(whole, range(0, len(whole), padded(size)), size))


def copy(sources: list[memoryview], targets: list[memoryview]) -> None:
    """With numpy, which lets go of the GIL."""
    for source, target in zip(sources, targets, strict=True):
        np.copyto(np.asarray(target), np.asarray(source))
