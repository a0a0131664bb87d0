"""The parts of a transfer that need no network: ciphertext, checksums and UCX's settings."""

import asyncio
import os
import threading
from itertools import pairwise
from unittest import mock

import pytest

from kvd.cluster import messages
from kvd.cluster.peer import KeyShares
from kvd.cluster.transfers.encryption import Cipher, cut_into_batches
from kvd.cluster.transfers.receiver import Receiver, Reception
from kvd.cluster.transfers.verifier import Verifier
from kvd.config.errors import StartError
from kvd.manager.sealer import checksums
from kvd.transport import adapters, tuning
from kvd.transport.frames import Frame
from kvd.transport.memory import Memory
from kvd.transport.server import Source
from kvd.transport.stream import Stream
from kvd.transport.transfer import Read, Transfer
from kvd_client import TransferFailed

MIB = 1 << 20
SPANS = [(0, 100), (MIB, 10 * MIB), (200, 300)]
KEY = (b"caller's share", b"holder's share", b"salt")


def encrypted(memory, batch):
    buffer = memoryview(bytearray(batch.nbytes))
    Cipher(*KEY).encrypt(batch, memory, buffer)
    return buffer


def test_pieces_survive_encryption_and_count_as_done_only_when_whole():
    source = memoryview(os.urandom(10 * MIB))
    target = memoryview(bytearray(10 * MIB))
    batches = list(cut_into_batches(SPANS))
    assert [batch.pieces_after for batch in batches] == [1, 1, 3]
    for batch in batches:
        buffer = encrypted(source, batch)
        start, _ = batch.parts[0]
        assert source[start : start + 32].tobytes() not in buffer.tobytes()
        Cipher(*KEY).decrypt(batch, target, buffer)
    for start, end in SPANS:
        assert target[start:end] == source[start:end]
    assert not any(target[300:MIB])


@pytest.mark.parametrize("change", ["a bit", "the batch", "the order", 0, 1, 2])
def test_ciphertext_opens_only_unchanged_in_its_place_and_with_its_key(change):
    memory = memoryview(bytearray(os.urandom(200)))
    (batch,) = cut_into_batches([(0, 100), (100, 200)])
    buffer = encrypted(memory, batch)
    key = [b"other" if part == change else value for part, value in enumerate(KEY)]
    if change == "a bit":
        buffer[150] ^= 1
    elif change == "the batch":
        batch = batch._replace(number=1)
    elif change == "the order":
        buffer = memoryview(buffer[116:].tobytes() + buffer[:116].tobytes())
    with pytest.raises(TransferFailed, match="altered"):
        Cipher(*key).decrypt(batch, memory, buffer)


def test_peer_that_never_answers_leaves_buffers_for_the_others():
    def peer():
        silent = mock.Mock(version=messages.READS_VERSION, key_shares=KeyShares(b"a", b"b"))
        silent.call.side_effect = lambda _request: asyncio.Future()
        return silent

    async def pull_from(*peers):
        receiver = Receiver(mock.Mock(), 60, encrypt=True)
        verifier = Verifier([(0, 100 * MIB)], [1], None, None)
        receptions = [Reception(receiver, peer, None, verifier) for peer in peers]
        grant = messages.Grant(1, 60, salt=b"salt")
        pulls = [asyncio.create_task(reception.run(grant, None)) for reception in receptions]
        for _ in range(10):
            await asyncio.sleep(0)
        assert not any(pull.done() for pull in pulls)

    frozen = peer()
    other = peer()
    asyncio.run(pull_from(frozen, frozen, frozen, other))
    assert frozen.call.call_count == other.call.call_count == 8


def test_checksums_are_computed_side_by_side_and_committed_in_order():
    spans = [(8 * MIB * number, 8 * MIB * (number + 1)) for number in range(4)]
    second_is_done = threading.Event()
    committed = []

    def compute(pieces):
        if pieces.start == 0 and len(os.sched_getaffinity(0)) > 1:
            assert second_is_done.wait(30)
        second_is_done.set()
        return list(range(pieces.start, pieces.stop))

    def commit(pieces, checksums):
        assert checksums == list(range(pieces.start, pieces.stop))
        committed.extend(checksums)

    async def transfer():
        verifier = Verifier(spans, [1] * 4, compute, commit)
        verifier.landed(4)
        await verifier.finish()

    asyncio.run(transfer())
    assert committed == [0, 1, 2, 3]


def test_bytes_that_pass_are_summed_by_block_however_they_are_cut():
    data = memoryview(os.urandom(100))
    committed = []

    async def transfer():
        verifier = Verifier(
            [(0, 90), (500, 510)], [3, 1], None, lambda _, sums: committed.extend(sums)
        )
        for start, end in pairwise([0, 7, 30, 89, 100]):
            verifier.passing(data[start:end])
        verifier.landed(2)
        await verifier.finish()

    asyncio.run(transfer())
    assert committed == checksums(data, [0, 30, 60, 90], [30, 30, 30, 10])


@pytest.mark.parametrize(
    ("frames", "error"),
    [
        ([(0, 0, 6), (0, 6, 4), (1, 0, 10)], None),
        ([(0, 0, 11)], "longer than its piece"),
        ([(0, 0, 6), (0, 7, 3)], "out of order"),
        ([(1, 0, 10)], "out of order"),
        ([(0, 0, 10), (1, 0, 10), (2, 0, 1)], "out of order"),
        ([(0, 0, 0), (0, 0, 10)], "grant has run out"),
    ],
)
def test_stream_writes_only_within_its_pieces(frames, error):
    view = memoryview(bytearray(40))

    async def receive():
        transfer = Transfer(b"worker", Memory(view), [(5, 15), (25, 35)], Read(Source(1)))
        stream = Stream(transfer, 1, mock.Mock())
        assert not stream.advance()
        for piece, offset, nbytes in frames:
            stream.take(Frame(stream.id, piece, offset), memoryview(b"\1" * nbytes))
        assert stream.advance()
        return stream.error

    if error:
        assert error in asyncio.run(receive())
    else:
        assert asyncio.run(receive()) is None
        assert sum(view) == 20
    assert not any([*view[:5], *view[15:25], *view[35:]])


@pytest.mark.parametrize(
    ("variables", "ports"),
    [
        ({}, ["mlx5_0:1", "mlx5_1:1"]),
        ({"UCX_TLS": "tcp"}, []),
        ({"UCX_TLS": "^ib"}, []),
        ({"UCX_TLS": "^sm"}, ["mlx5_0:1", "mlx5_1:1"]),
        ({"UCX_TLS": "rc_x,tcp"}, ["mlx5_0:1", "mlx5_1:1"]),
        ({"UCX_NET_DEVICES": "mlx5_1:1,eth0"}, ["mlx5_1:1"]),
        ({"UCX_NET_DEVICES": "^mlx5_1:1"}, ["mlx5_0:1"]),
        ({"UCX_NET_DEVICES": "eth0"}, []),
    ],
)
def test_operators_variables_narrow_the_adapters(monkeypatch, variables, ports):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(adapters, "usable_ports", lambda: ["mlx5_0:1", "mlx5_1:1"])
    monkeypatch.setattr(tuning, "interface_of", lambda _host: "eth0")
    assert tuning.tune("10.0.0.1").rdma_ports == ports
    assert variables.items() <= os.environ.items()


def test_rdma_is_told_by_the_transport_and_not_by_the_device():
    assert adapters.is_rdma("rc_mlx5/mlx5_0:1,tcp/eth0")
    assert adapters.is_rdma("srd/efa:1")
    assert not adapters.is_rdma("tcp/rc0")
    assert not adapters.is_rdma("unknown")
    assert not adapters.is_rdma("ud_verbs/mlx5_0:1,tcp/eth0")


def test_memory_is_locked_once_for_each_adapter():
    ports = ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1"]
    adapters.require_memlock(2560 * MIB, 1024 * MIB, ports)
    with pytest.raises(StartError, match=r"must lock 2\.5 GiB.*LimitMEMLOCK"):
        adapters.require_memlock(2559 * MIB, 1024 * MIB, ports)
