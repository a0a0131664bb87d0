"""The format of a record, and a reader that trusts nothing in the file."""

import struct
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace
from kvd_client.wire import Hash, Id

from ..cache.survivors import COLUMNS, Survivors
from ..cache.table import Ints

UNIT = 128
HEAD = struct.Struct("<QqQ")  # checksum of the body, last use, length of the body
_CHECKSUM, USED, LENGTH = range(3)
_LONGEST_BODY = 1 << 20
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]


class NamespaceRecord(msgspec.Struct, array_like=True, tag=0, gc=False):
    number: Id
    namespace: Namespace


class EntryRecord(msgspec.Struct, array_like=True, tag=1, gc=False):
    namespace: Id
    hash: Hash
    offset: _Count
    checksum: Annotated[int, msgspec.Meta(ge=0)]
    birth: _Count
    parent: _Count
    note: bytes | None = None


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(NamespaceRecord | EntryRecord)


@dataclass
class Contents:
    namespaces: list[Namespace]
    named_by: dict[Namespace, tuple[int, int]]  # its number, and the unit of its record
    entries: Survivors
    damaged: int


def encode(record: NamespaceRecord | EntryRecord, used: int, seed: int) -> bytes:
    body = _encoder.encode(record)
    return HEAD.pack(xxh3_64_intdigest(body, seed), used, len(body)) + body


def words(area: memoryview) -> NDArray[np.int64]:
    """A row for each unit, which starts with the fields of `HEAD`. Unit 0 holds no record."""
    return np.frombuffer(area, np.int64, len(area) // UNIT * UNIT // 8).reshape(-1, UNIT // 8)


def units_of(length: int) -> int:
    return -(-(HEAD.size + length) // UNIT)


def scan(area: memoryview, seed: int) -> Contents:
    heads = words(area)
    written = np.flatnonzero(heads[1:].any(axis=1)) + 1
    sums, lengths = heads[written, _CHECKSUM].view(np.uint64), heads[written, LENGTH]
    names: dict[int, tuple[Namespace, int]] = {}
    records, units, damaged, next_unit = [], [], 0, 0
    for unit, checksum, length in zip(
        written.tolist(), sums.tolist(), lengths.tolist(), strict=True
    ):
        if unit < next_unit:
            continue
        start = unit * UNIT + HEAD.size
        try:
            if not 0 < length <= min(_LONGEST_BODY, len(heads) * UNIT - start):
                raise ValueError
            if xxh3_64_intdigest(body := area[start : start + length], seed) != checksum:
                raise ValueError
            record = _decoder.decode(body)
        except (ValueError, msgspec.DecodeError, RecursionError):
            damaged += 1
            continue
        next_unit = (start + length - 1) // UNIT + 1
        if isinstance(record, EntryRecord):
            records.append(record)
            units.append(unit)
        else:
            names[record.number] = record.namespace, unit
    named_by = {namespace: (number, unit) for number, (namespace, unit) in names.items()}
    entries = _columns(records, np.array(units, np.int64), heads, named_by)
    return Contents(list(named_by), named_by, entries, damaged + len(records) - len(entries))


def _columns(
    records: list[EntryRecord],
    units: Ints,
    heads: NDArray[np.int64],
    named_by: dict[Namespace, tuple[int, int]],
) -> Survivors:
    """Without those whose namespace is lost, and with one entry a key."""
    places = {number: place for place, (number, _) in enumerate(named_by.values())}
    found = np.zeros(len(records), COLUMNS)
    found["space"] = [places.get(each.namespace, -1) for each in records]
    found["size"] = np.array([*(min(each.entry_bytes, 1 << 62) for each in named_by), 0])[
        found["space"]
    ]
    found["record"], found["used"] = units, heads[units, USED]
    for name in ("hash", "offset", "checksum", "birth", "parent", "note"):
        found[name] = np.fromiter(
            [getattr(each, name) for each in records], COLUMNS[name], len(records)
        )
    found = found[found["space"] >= 0]
    if len(set(found["hash"].tolist())) < len(found):
        keys = zip(found["space"].tolist(), found["hash"].tolist(), strict=True)
        found = found[list({key: place for place, key in enumerate(keys)}.values())]
    return found
