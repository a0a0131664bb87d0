"""Both hash tables beside a dictionary, and the packed form of hashes."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvd.cache.entries import ABSENT
from kvd.cache.keys.columns import KeyColumns
from kvd.cache.keys.native import NativeKeyTable
from kvd.cache.keys.plain import PlainKeyTable
from kvd_client.codec import packed
from kvd_client.layout import Namespace, Segment
from kvd_client.wire import MAX_BLOCKS, PackedHashes, Want

NAMESPACE = Namespace("model", (Segment(1, 1, 64),), 16)
BOTH = pytest.mark.parametrize("kind", [NativeKeyTable, PlainKeyTable])
# Hashes that differ only in their length, or only beyond the 32 bytes of a cell.
ALIKE = [b"\0" * length for length in (1, 2, 31, 32, 33, 256)] + [b"\0" * 255 + b"\1"]
HASHES = st.one_of(st.sampled_from(ALIKE), st.binary(min_size=1, max_size=40))


def table_of(kind, rows):
    keys = KeyColumns()
    keys.grow(rows)
    return keys, kind(keys)


@BOTH
@given(st.lists(st.tuples(st.integers(0, 1), HASHES), max_size=60))
def test_table_agrees_with_a_dictionary(kind, toggled):
    keys, table = table_of(kind, 60)
    rows = {}
    free = list(range(1, 61))
    for space, block_hash in toggled:
        if (space, block_hash) in rows:
            free.append(rows.pop((space, block_hash)))
            table.remove(np.array(free[-1:]))
        else:
            row = np.array([free.pop()])
            keys.set(row, space, [block_hash])
            table.insert(row)
            rows[space, block_hash] = row.item()
    asked = [block_hash for _, block_hash in toggled] + ALIKE
    for space in (0, 1):
        expected = [rows.get((space, block_hash), ABSENT) for block_hash in asked]
        assert table.find(space, asked).tolist() == expected
    assert keys.hashes(np.array(list(rows.values()), np.int64)) == [key for _, key in rows]


@BOTH
def test_removal_from_a_crowded_table_loses_no_neighbour(kind):
    count = 20_000
    keys, table = table_of(kind, count)
    hashes = [number.to_bytes(32) for number in range(count)]
    rows = np.arange(1, count + 1)
    keys.set(rows, 0, hashes)
    for part in np.array_split(rows, 7):
        table.insert(part)
    table.remove(rows[rows % 3 > 0])
    expected = np.where(rows % 3 > 0, ABSENT, rows)
    assert (table.find(0, hashes) == expected).all()
    assert (table.find(0, PackedHashes(32, b"".join(hashes))) == expected).all()


@BOTH
@given(st.lists(HASHES, max_size=8))
def test_repeated_hashes_are_noticed(kind, hashes):
    is_distinct = len(set(hashes)) == len(hashes)
    assert kind.are_distinct(hashes) == is_distinct
    assert kind.are_distinct(packed(Want(NAMESPACE, hashes)).hashes) == is_distinct


@pytest.mark.parametrize("width", [1, 8, 32, 33, 256])
def test_packed_hashes_read_like_their_list(width):
    hashes = [bytes([number]) * width for number in range(5)]
    sent = msgspec.msgpack.encode(packed(Want(NAMESPACE, hashes)))
    received = msgspec.msgpack.decode(sent, type=Want).hashes
    assert isinstance(received, PackedHashes)
    assert (list(received), received[-1], received[1:3]) == (hashes, hashes[-1], hashes[1:3])
    keys, table = table_of(NativeKeyTable, 5)
    keys.set(np.arange(1, 6), 0, hashes)
    table.insert(np.arange(1, 6))
    assert table.find(0, received).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("hashes", [[], [b"a", b"bc"], [b""], [b"x" * 257], ["text"]])
def test_what_cannot_be_packed_stays_a_list(hashes):
    assert packed(Want(NAMESPACE, hashes)).hashes is hashes


@pytest.mark.parametrize(("width", "nbytes"), [(32, 33), (0, 0), (257, 257), (1, MAX_BLOCKS + 1)])
def test_malformed_packed_hashes_are_refused(width, nbytes):
    sent = msgspec.msgpack.encode({"width": width, "data": bytes(nbytes)})
    with pytest.raises(msgspec.ValidationError):
        msgspec.msgpack.decode(sent, type=PackedHashes)
