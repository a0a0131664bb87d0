"""The order in which the native loop serves jobs, on a driver that the test steps."""

import ctypes
import os
import struct
import threading
from ctypes import c_int, c_uint64

import numpy as np
import pytest
from support.daemons import until

from kvd.devices.cuda import _loop

MIB = 1 << 20
BATCH = 32 * MIB
QUEUED = 4  # batches on a stream
LOADS, STORES = 1, 2  # the streams
FIRED = b"fired".ljust(64)
NOT_READY = 600
PROBE = 999  # the number of the jobs that `settle` makes


class Handle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


class Rig:
    """A job is known by its number, which is also the top of its addresses."""

    def __init__(self):
        self.copies = {LOADS: [], STORES: []}  # the job of each batch that was queued
        self.allowed = {LOADS: 0, STORES: 0}  # how many of them have ended
        self.fences = {FIRED: lambda: True}
        self.ended = []
        self._mappings = []  # they must outlive their jobs
        self._events = {1: self.fences[FIRED]}
        self._callbacks = [
            ctypes.CFUNCTYPE(c_int, c_uint64)(
                lambda event: 0 if self._events[event]() else NOT_READY
            ),
            ctypes.CFUNCTYPE(c_int, c_uint64, c_uint64)(self._record),
            ctypes.CFUNCTYPE(c_int, ctypes.POINTER(c_uint64), Handle)(self._open),
            None,
            None,
            ctypes.CFUNCTYPE(c_int, *[c_uint64] * 4)(self._copy),
            None,
            None,
        ]
        driver = [ctypes.cast(callback, ctypes.c_void_p).value or 0 for callback in self._callbacks]
        lanes = [
            [stream, *range(100 * stream, 100 * stream + _loop.MOST_BATCHES)]
            for stream in (LOADS, STORES)
        ]
        self.fd = os.eventfd(0)
        self.loop = _loop.new_loop(
            *(struct.pack(f"{len(each)}P", *each) for each in (driver, *lanes)), self.fd
        )
        self.mapping = self.new_mapping()
        self.thread = threading.Thread(target=_loop.run, args=(self.loop,))
        self.thread.start()

    def new_mapping(self):
        self._mappings.append(_loop.new_mapping(0, 0, 1 << 60, 0, 0, FIRED, 1))
        return self._mappings[-1]

    def submit(self, number, nbytes, stream=LOADS, *, urgent=False, fence=FIRED, mapping=None):
        offsets = range(number << 40, (number << 40) + nbytes, MIB)
        descriptors = np.array([[offset, offset, MIB, 1, 0, 0] for offset in offsets], np.int64)
        _loop.submit(
            self.loop,
            mapping or self.mapping,
            number,
            stream == STORES,
            urgent,
            fence,
            600,
            descriptors,
        )

    def take_ended(self):
        self.ended += [number for number, *_ in _loop.take_ended(self.loop)]
        return self.ended

    def fill(self, stream=LOADS):
        """Waits until the stream has all that the loop will queue."""
        until(lambda: len(self.copies[stream]) == self.allowed[stream] + QUEUED)

    def settle(self):
        """Returns once the loop has looked at every job submitted so far."""
        seen = threading.Event()
        self.fences[fence := os.urandom(64)] = lambda: seen.set() or False
        self.submit(PROBE, 0, STORES, fence=fence, mapping=(mapping := self.new_mapping()))
        assert seen.wait(30)
        _loop.cancel(self.loop, mapping)

    def finish(self, count):
        self.allowed = {LOADS: 1 << 30, STORES: 1 << 30}
        until(lambda: len(set(self.take_ended()) - {PROBE}) == count)
        return [number for number in self.ended if number != PROBE]

    def _open(self, result, handle):
        result[0] = event = 1000 + len(self._events)
        self._events[event] = self.fences[bytes(handle)]
        return 0

    def _copy(self, destination, source, size, stream):
        self.copies[stream].append(source >> 40)
        return 0

    def _record(self, event, stream):
        position = len(self.copies[stream])
        self._events[event] = lambda: self.allowed[stream] >= position
        return 0


@pytest.fixture
def rig():
    running = Rig()
    yield running
    _loop.stop(running.loop)
    running.thread.join()
    os.close(running.fd)


def test_both_streams_are_kept_full_but_short(rig):
    rig.submit(1, 10 * BATCH, STORES)
    rig.submit(2, 10 * BATCH)
    for ended in range(5):
        rig.allowed = {LOADS: ended, STORES: ended}
        rig.fill(LOADS)
        rig.fill(STORES)
    assert rig.take_ended() == []
    assert sorted(rig.finish(2)) == [1, 2]
    assert rig.copies == {LOADS: [2] * 10, STORES: [1] * 10}
    assert os.eventfd_read(rig.fd)


def test_small_load_overtakes_a_large_one(rig):
    rig.submit(1, 20 * BATCH)
    rig.fill()
    rig.submit(2, MIB)
    rig.settle()
    assert rig.finish(2) == [2, 1]
    assert rig.copies[LOADS].index(2) == QUEUED + 1  # after the oldest load's turn


def test_small_loads_cannot_starve_a_large_one(rig):
    rig.submit(1, 8 * BATCH)
    rig.fill()
    for number in range(2, 102):
        rig.submit(number, BATCH // 2)
    rig.settle()
    assert rig.finish(101).index(1) < 20


def test_equal_loads_end_one_after_another(rig):
    for number in range(1, 5):
        rig.submit(number, 5 * BATCH)
    rig.finish(4)
    assert rig.copies[LOADS] == sorted([1, 2, 3, 4] * 5)


def test_stores_end_in_order_and_urgent_ones_first(rig):
    rig.submit(1, 6 * BATCH, STORES)
    rig.fill(STORES)
    rig.submit(2, 0, STORES)
    rig.submit(3, MIB, STORES, urgent=True)
    rig.submit(4, MIB, STORES, urgent=True)
    rig.settle()
    assert rig.finish(4) == [3, 4, 1, 2]


def test_store_does_not_overtake_one_whose_fence_fired_a_moment_earlier(rig):
    fired = []
    rig.fences[first := b"1" * 64] = lambda: bool(fired)
    rig.fences[second := b"2" * 64] = lambda: (
        fired.append(True) or True
    )  # both fire just as this one is polled
    rig.submit(1, MIB, STORES, fence=first)
    rig.submit(2, 0, STORES, fence=second)
    assert rig.finish(2) == [1, 2]


def test_cancelled_job_ends_only_after_its_batches_and_ahead_of_other_work(rig):
    dying = rig.new_mapping()
    rig.submit(1, 10 * BATCH, mapping=dying)
    rig.fill()
    rig.submit(2, 5 * BATCH)
    _loop.cancel(rig.loop, dying)
    rig.settle()
    assert 1 not in rig.take_ended()
    assert rig.finish(2) == [1, 2]
    assert rig.copies[LOADS].count(1) == QUEUED


def test_pause_waits_for_queued_batches_and_queues_no_more(rig):
    rig.submit(1, 10 * BATCH)
    rig.fill()
    (pausing := threading.Thread(target=_loop.pause, args=(rig.loop,))).start()
    pausing.join(0.2)
    assert pausing.is_alive()
    rig.allowed[LOADS] = 10
    pausing.join()
    rig.settle()
    assert len(rig.copies[LOADS]) == QUEUED
    _loop.resume(rig.loop)
    assert rig.finish(1) == [1]
