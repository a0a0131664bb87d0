"""Engines on the host, on the simulated GPU and on a real one, behind one interface."""

import gc
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from kvd_client import Client

from . import programs
from .daemons import until
from .ranks import LAYOUT, Rank, pages, prompt

TESTS = Path(__file__).parents[1]


def queue_loads(engine):
    """About 25 GB of them, so that some are under way for a good while, at any speed."""
    engine.store(hashes := prompt("a", 200))
    hit = engine.cache.lookup(hashes, readers=9999).result()
    return [engine.cache.load(hit, range(200)) for _ in range(2000)]


class GpuRank(Rank):
    """A rank whose `bytes` are a pinned twin of its GPU memory, inside a larger allocation."""

    def __init__(self, daemon, layout=LAYOUT, namespace="model", inset=256, **keywords):
        from kvd.bench.gpu_memory import GpuMemory

        self.layout = layout
        self.client = Client(getattr(daemon, "run_dir", daemon), **keywords)
        self.memory, self._gate = GpuMemory(inset + layout.nbytes + 64), GpuMemory(4)
        self._gate.host[:] = 0
        self.bytes = self.memory.host
        self.pages = pages(self.bytes[inset:], layout)
        whole = self.memory.__cuda_array_interface__
        self.__cuda_array_interface__ = whole | {
            "shape": (layout.nbytes,),
            "data": (self.memory.address + inset, False),
        }
        self._random = np.random.default_rng(0)
        self.cache = self.client.attach(self, layout, namespace)

    def __exit__(self, *_):
        self.open_gate()
        self.client.close()

    def flush(self):
        self.memory.upload()

    def refresh(self):
        self.memory.download()

    def flush_late(self):
        """Queues the upload behind a gate, like a kernel that has been launched but has not run."""
        from kvd.bench.gpu_memory import LEGACY_STREAM
        from kvd_client.driver import call

        self._gate.host[0] = 0
        call("cuStreamWaitValue32", LEGACY_STREAM, self._gate.host_address, 1, 0)
        call(
            "cuMemcpyAsync",
            self.memory.address,
            self.memory.host_address,
            len(self.bytes),
            LEGACY_STREAM,
        )

    def open_gate(self):
        self._gate.host[0] = 1


class Device:
    """`kind` is host, simulated or gpu."""

    def __init__(self, kind, daemons, stack):
        self.kind, self.daemons, self._stack = kind, daemons, stack
        self.directory = daemons.directory / "gpu"

    def rank(self, daemon, *arguments, **keywords):
        return self._stack.enter_context(
            (Rank if self.kind == "host" else GpuRank)(daemon, *arguments, **keywords)
        )

    def vmm_rank(self, daemon, *arguments, **keywords):
        from .vmm_memory import VmmRank

        return self._stack.enter_context(VmmRank(daemon, *arguments, **keywords))

    def worker(self, daemon, script):
        """A rank named `engine` in its own process, which runs `script` and waits to be killed."""
        preamble = f"""
from support.devices import *
from support.ranks import *
if {self.kind != "host"}:
    from kvd.bench.gpu_memory import use_gpu
    (gpu := use_gpu()).__enter__()
engine = {"Rank" if self.kind == "host" else "GpuRank"}({str(daemon.run_dir)!r})
"""
        command = [sys.executable, "-c", f"{preamble}{script}\nprint(flush=True)\ninput()"]
        process = self._stack.enter_context(
            subprocess.Popen(command, stdin=-1, stdout=-1, cwd=TESTS)
        )
        self._stack.callback(process.kill)
        assert process.stdout.readline() == b"\n"
        return process

    def state(self, daemon):
        """Of the simulated driver in the daemon."""
        return json.loads((self.directory / f"state-{daemon.process.pid}").read_text())

    def fail_next(self, function, status):
        (draft := self.directory / "draft").write_text(status)
        draft.replace(self.directory / f"fail-{function}")

    def wait_until_released(self, daemon):
        until(lambda: daemon.is_idle() and not daemon.status()["gpus"])
        if self.kind == "simulated" and (self.directory / f"state-{daemon.process.pid}").exists():
            state = self.state(daemon)
            assert (state["contexts"], state["pinned"], state["imported"]) == ([], 0, 0)


@contextmanager
def using(kind, daemons, request):
    with pytest.MonkeyPatch.context() as patch, ExitStack() as outer:
        ranks = ExitStack()
        device = Device(kind, daemons, ranks)
        if kind == "simulated":
            from . import simulated_gpu

            programs.require("g++")  # which compiles the copy kernel for the CPU
            device.directory.mkdir()
            patch.setenv("SIMULATED_GPU", str(device.directory))
            patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
            device.driver = simulated_gpu.install(patch.setattr)
        if kind != "host":
            patch.setenv(
                "PYTHONPATH",
                os.pathsep.join(map(str, [TESTS / "support/site", TESTS, TESTS.parent])),
            )
            _enter_gpu(outer, request)
        with ranks:
            yield device
        gc.collect()  # the clients of ranks that failed to attach
        for daemon in daemons.running():
            device.wait_until_released(daemon)
        violations = device.directory / "violations"
        assert not violations.exists(), violations.read_text()


def _enter_gpu(stack, request):
    try:
        from kvd.bench.gpu_memory import use_gpu

        stack.enter_context(use_gpu())
    except Exception as error:  # noqa: BLE001
        asked_for = "gpu" in request.config.option.markexpr or not request.node.get_closest_marker(
            "gpu"
        )
        (pytest.fail if asked_for else pytest.skip)(f"no usable GPU: {error}")
