import os

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvd.devices import numa
from kvd.devices.cuda import _loop

MAX_PITCH = 6
CHUNK_BYTES = 16


def moves(rectangles):
    return sorted(
        (source + row * source_pitch + byte, destination + row * destination_pitch + byte)
        for source, destination, width, rows, source_pitch, destination_pitch in rectangles
        for row in range(rows)
        for byte in range(width)
    )


@st.composite
def neighbours(draw):
    """Rectangles that often continue the one before."""
    result, source, destination = [], 0, 1000
    for _ in range(draw(st.integers(1, 8))):
        if not result or draw(st.booleans()):
            width = draw(st.integers(1, 3))
            pitches = [width + draw(st.sampled_from([0, 0, 1, 9])) for _ in range(2)]
        rows = draw(st.integers(1, 3))
        result.append([source, destination, width, rows, *pitches])
        source += rows * pitches[0] + draw(st.sampled_from([0, 0, 5]))
        destination += rows * pitches[1]
    return np.array(result)


@given(neighbours())
def test_plan_moves_the_same_bytes_within_the_pitch_and_chunk_limits(descriptors):
    copies = _loop.plan_store(descriptors, MAX_PITCH, CHUNK_BYTES)
    assert moves(copies) == moves(descriptors.tolist())
    assert all(max(pitches) <= MAX_PITCH for _, _, _, rows, *pitches in copies if rows > 1)
    chunk_of = {
        move: row[1] // CHUNK_BYTES for row in descriptors.tolist() for move in moves([row])
    }
    assert all(len({chunk_of[move] for move in moves([copy])}) == 1 for copy in copies)


def test_cpus_near_nodes_and_devices(tmp_path):
    first = min(os.sched_getaffinity(0))
    files = {
        "devices/system/node/node0/cpulist": f"{first},9000-9001\n",
        "devices/system/node/node1/cpulist": "\n",  # memory without CPUs
        "bus/pci/devices/0000:c1:00.0/local_cpulist": f"{first}-{first}\n",
    }
    assert numa.nodes(tmp_path) == [set()]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert numa.nodes(tmp_path) == [{first}]
    assert numa.near("00000000:C1:00.0", tmp_path) == {first}
    assert numa.near("0000:C2:00.0", tmp_path) == set()
