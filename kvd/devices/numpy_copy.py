"""A numpy version of `_copy.c`, for machines with no compiler and as a reference in tests."""

import numpy as np

from .rectangles import Descriptors


def copy(destination: memoryview, source: memoryview, descriptors: Descriptors) -> None:
    for descriptor in descriptors.tolist():
        source_offset, destination_offset, width, rows, source_pitch, destination_pitch = descriptor
        shape = (rows, width)
        np.copyto(
            np.ndarray(shape, np.uint8, destination, destination_offset, (destination_pitch, 1)),
            np.ndarray(shape, np.uint8, source, source_offset, (source_pitch, 1)),
        )


def put(destination: memoryview, start: int, source: memoryview) -> None:
    """Unlike an assignment to a memoryview, this releases the GIL."""
    np.frombuffer(destination, np.uint8, len(source), start)[:] = np.frombuffer(source, np.uint8)
