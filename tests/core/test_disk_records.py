from hypothesis import given
from hypothesis import strategies as st

from kvd.tiers.disk import records
from kvd_client import Layout, Namespace

NAMESPACE = Namespace.of("model", Layout(1, 1, 1, 1, 1))
entries = st.none() | st.tuples(st.binary(min_size=1, max_size=40), st.integers(0, (1 << 64) - 1))
batches = st.builds(
    records.Record,
    st.just("0"),
    st.just(NAMESPACE),
    st.integers(0, 1 << 40),
    st.lists(entries, max_size=4),
)


@given(
    st.lists(batches, min_size=1, max_size=5),
    st.integers(0, 9999),
    st.binary(min_size=1, max_size=30),
)
def test_damage_loses_exactly_the_records_that_it_touches(written, place, scribble):
    encoded = [records.encode(each, 7) for each in written]
    data = bytearray(b"".join(encoded))
    place %= len(data)
    data[place : place + len(scribble)] = scribble[: len(data) - place]
    intact, start = [], 0
    for batch, record in zip(written, encoded, strict=True):
        intact += [batch] * (data[start : start + len(record)] == record)
        start += len(record)
    assert records.scan(bytes(data), 7) == (intact, int(intact != written))


def test_hash_that_looks_like_a_record_is_not_taken_for_one():
    inner = records.encode(records.Record("0", NAMESPACE, 0, []), seed=0)
    outer = records.encode(records.Record("0", NAMESPACE, 0, [(inner, 0)]), seed=7)
    assert records.scan(outer[:-1], 7) == ([], 1)
