import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvd.devices import _copy, numpy_copy
from kvd.devices.rectangles import batches

SIZE = 4 << 20
SOURCE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


@st.composite
def rectangles(draw):
    width = draw(st.one_of(st.integers(1, 700), st.sampled_from([4096, 65536, 200_001])))
    rows = draw(st.integers(1, 16))
    pitches = [width + draw(st.integers(0, 130)) for _ in range(2)]
    starts = [draw(st.integers(0, SIZE - (rows - 1) * pitch - width)) for pitch in pitches]
    return [*starts, width, rows, *pitches]


@given(st.lists(rectangles(), max_size=6), st.booleans())
def test_c_equals_numpy(rows, streaming):
    if streaming:  # only a large batch uses non-temporal stores
        rows = [[1, 3, 1 << 20, 1, 0, 0], *rows]
    descriptors = np.array(rows, np.int64).reshape(-1, 6)
    native, oracle = np.zeros(SIZE, np.uint8), np.zeros(SIZE, np.uint8)
    _copy.copy(native.data, SOURCE.data, descriptors)
    numpy_copy.copy(oracle.data, SOURCE.data, descriptors)
    assert np.array_equal(native, oracle)
    assert oracle.any() or sum(row[2] for row in rows) < 8


@pytest.mark.parametrize("module", [_copy, numpy_copy])
@given(st.integers(0, 130), st.sampled_from([1, 63, 511, 512, 4097, 200_001]))
def test_put_writes_exactly_its_bytes_and_nothing_outside(module, start, nbytes):
    target = np.zeros(start + nbytes + 1, np.uint8)
    module.put(target.data, start, SOURCE[:nbytes].data)
    assert np.array_equal(target, np.pad(SOURCE[:nbytes], (start, 1)))
    with pytest.raises(ValueError):
        module.put(target.data, start + 2, SOURCE[:nbytes].data)


@pytest.mark.parametrize(
    "row",
    [
        [-1, 0, 8, 1, 8, 8],
        [0, 93, 8, 1, 8, 8],
        [93, 0, 8, 1, 8, 8],
        [0, 0, 8, 13, 8, 8],
        [50, 50, 8, 2, -60, 8],
        [0, 0, 8, 1 << 62, 8, 8],
        [0, 0, 8, 5, 1 << 62, 8],
        [0, 0, -8, 1, 8, 8],
    ],
)
def test_c_refuses_a_whole_batch_that_leaves_its_buffers(row):
    destination = np.zeros(100, np.uint8)
    with pytest.raises(ValueError, match="outside"):
        _copy.copy(destination.data, SOURCE[:100].data, np.array([[0, 0, 8, 1, 8, 8], row]))
    assert not destination.any()


def test_c_lets_python_run_during_a_batch():
    source, destination = np.ones(SIZE, np.uint8), np.zeros(SIZE, np.uint8)
    descriptors = np.array([[0, 0, SIZE - 1, 2000, 0, 0], [0, SIZE - 1, 1, 1, 0, 0]])
    thread = threading.Thread(target=_copy.copy, args=(destination.data, source.data, descriptors))
    thread.start()
    while not destination[0]:
        pass
    seen_in_mid_batch = not destination[-1]
    thread.join()
    assert seen_in_mid_batch


@given(st.integers(0, 50), st.integers(1, 500))
def test_batches_cover_every_descriptor_once(count, nbytes):
    descriptors = np.array([[number, 0, 10, 3, 0, 0] for number in range(count)], np.int64).reshape(
        -1, 6
    )
    pieces = list(batches(descriptors, nbytes))
    assert [row[0] for piece in pieces for row in piece] == list(range(count))
    assert all(len(piece) <= max(1, nbytes // 30) for piece in pieces)
