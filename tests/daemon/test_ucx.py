"""Two UCX contexts in one process, for what daemons can be made to do only by chance."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from kvd.transport.memory import Memory
from kvd.transport.transfer import Read, Receive, Send, Transfer
from kvd.transport.tuning import tune
from kvd.transport.ucx import Ucx

MIB = 1 << 20


def in_a_process(scenario):
    """UCX takes its settings from the environment, and keeps its context for good."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(run, scenario).result()


def run(scenario):
    async def with_two_nodes():
        nodes = [Node(), Node()]
        try:
            await asyncio.wait_for(scenario(*nodes), 30)
        finally:
            for node in nodes:
                node.ucx.stop()

    asyncio.run(with_two_nodes())


class Node:
    def __init__(self):
        self.ucx = Ucx(tune("127.0.0.1"), 2, require_rdma=False)
        self.memory = Memory(memoryview(bytearray(MIB)))
        self.ucx.register(self.memory)

    def start(self, worker, operation):
        transfer = Transfer(worker.address, self.memory, [(0, MIB)], operation)
        self.ucx.links.run(transfer)
        return transfer


async def send_that_is_never_received(ours, theirs):
    first = [ours.start(theirs.ucx.links, Send(1)), theirs.start(ours.ucx.links, Receive(1))]
    assert [await transfer.error for transfer in first] == [None, None]
    ours.start(theirs.ucx.links, Send(10))
    receive = ours.start(theirs.ucx.links, Receive(20))
    assert "no progress" in await receive.error
    await receive.ended
    assert not ours.ucx.links.quarantined_bytes


def test_send_that_a_released_peer_gave_up_keeps_no_slots():
    in_a_process(send_that_is_never_received)


async def read_of_a_withdrawn_source(reader, holder):
    server = holder.ucx.server
    holder.memory.view[:] = b"\1" * MIB
    gone = server.expose(holder.memory, [(0, MIB)])
    server.withdraw(gone)
    good = server.expose(holder.memory, [(0, MIB)])
    reads = [reader.start(server, Read(source)) for source in (gone, good)]
    assert [await read.error for read in reads] == ["the peer's grant has run out", None]
    assert reader.memory.view == holder.memory.view


def test_grant_that_has_run_out_fails_no_other_read():
    in_a_process(read_of_a_withdrawn_source)
