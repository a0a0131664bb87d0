"""NIXL's and Mooncake's two ends, each a process that answers a line with a line."""

import ctypes
import json
import os
import sys

import numpy as np
from support.daemons import free_port
from xxhash import xxh3_64_intdigest

from kvd.bench.baselines import pool_like

from .workloads import GIB, rate

ENTRY = 2 << 20
OFFSETS = range(0, GIB, ENTRY)


class Nixl:
    def __init__(self, address, *, is_source):
        from nixl_cu12 import nixl_agent, nixl_agent_config

        self._agent = nixl_agent(
            f"agent{os.getpid()}", nixl_agent_config(enable_prog_thread=is_source)
        )
        self._agent.register_memory([(address, GIB, 0, "")], "DRAM")
        self.name, self._address = self._agent.get_agent_metadata().hex(), address

    def connect(self, name, address):
        ends = [
            self._agent.get_xfer_descs([(base + each, ENTRY, 0) for each in OFFSETS], "DRAM")
            for base in (self._address, address)
        ]
        self._handle = self._agent.initialize_xfer(
            "READ", *ends, self._agent.add_remote_agent(bytes.fromhex(name))
        )

    def pull(self):
        state = self._agent.transfer(self._handle)
        while state == "PROC":
            state = self._agent.check_xfer_state(self._handle)


class Mooncake:
    def __init__(self, address, *, is_source):
        from mooncake.engine import TransferEngine

        self._engine = TransferEngine()
        assert not self._engine.initialize(f"127.0.0.1:{free_port()}", "P2PHANDSHAKE", "tcp", "")
        assert not self._engine.register_memory(address, GIB)
        self.name, self._address = f"127.0.0.1:{self._engine.get_rpc_port()}", address

    def connect(self, name, address):
        self._batch = (
            name,
            *([base + each for each in OFFSETS] for base in (self._address, address)),
            [ENTRY] * len(OFFSETS),
        )

    def pull(self):
        self._engine.batch_transfer_sync_read(*self._batch)


def serve(kind, role):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the libraries print
    memory = pool_like(GIB)
    words, address = (
        np.frombuffer(memory, np.uint64),
        ctypes.addressof(ctypes.c_char.from_buffer(memory)),
    )
    end = {"NIXL": Nixl, "Mooncake": Mooncake}[kind](address, is_source=role == "source")
    if role == "source":
        words[:] = np.random.default_rng().bit_generator.random_raw(len(words))
        print(json.dumps([end.name, address, xxh3_64_intdigest(memory)]), file=answers)
        sys.stdin.read()
        return
    name, address, checksum = json.loads(input())
    end.connect(name, address)
    for _ in sys.stdin:
        words[:] = 0
        result = rate(end.pull)
        assert xxh3_64_intdigest(memory) == checksum
        print(result, file=answers)


if __name__ == "__main__":
    serve(*sys.argv[1:])
