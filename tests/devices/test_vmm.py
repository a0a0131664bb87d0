"""GPU memory that reaches the daemon as file descriptors, and engines that sleep."""

import os

import psutil
import pytest
from msgspec import structs
from support.daemons import until
from support.ranks import Rank, prompt
from support.vmm_memory import GAPPED, GRANULE, VmmMemory, layer_extents

from kvd.bench.gpu_memory import GpuMemory
from kvd_client import (
    AttachFailed,
    BadRequest,
    Client,
    Layout,
    Unsupported,
    VersionMismatch,
    VmmTensors,
    wire,
)
from kvd_client.cuda import VmmExport
from kvd_client.driver import cu

DENSE = structs.replace(GAPPED, layer_stride=0)
OLD_DAEMON = """
from kvd_client import wire
wire.NEWEST_VERSION = 1
wire.Attach.__annotations__["memory"] = wire.HostMemory | wire.CudaMemory
"""


@pytest.mark.parametrize("way", ["engines", "kernel"])
def test_layers_with_gaps_between_them_share_with_the_host(cuda, way):
    daemon = cuda.daemons.start(f"--cuda-copy={way}")
    engine = cuda.vmm_rank(daemon)
    engine.store(prompt("a", 40))
    with Rank(daemon, DENSE) as host:
        assert host.fetch(prompt("a", 40)) == 40
        host.store(prompt("b", 40))
    assert engine.fetch(prompt("b", 40)) == 40


def test_one_tensor_that_starts_inside_an_allocation_and_spans_several(cuda):
    layout = Layout(4, 40, 2, 16384, 16, layer_stride=32768, block_stride=131072)
    extents = [range(number * GRANULE, (number + 1) * GRANULE) for number in range(3)]
    tensors = [range(4096, 4096 + layout.nbytes)]
    engine = cuda.vmm_rank(cuda.daemons.start(), layout, extents, tensors)
    engine.store(prompt("a", 40))
    assert engine.fetch(prompt("a", 40)) == 40


def test_suspended_memory_may_be_replaced_and_the_gpu_stays_ready(cuda):
    daemon = cuda.daemons.start()
    engine = cuda.vmm_rank(daemon)
    engine.store(prompt("a", 8))
    descriptors = psutil.Process().num_fds()
    for _ in range(2):
        engine.cache.suspend().result(30)
        engine.memory.unmap()
        with pytest.raises(BadRequest, match="suspended"):
            engine.cache.store([b"x"], [0]).result(30)
        assert (daemon.status()["attachments"], len(daemon.status()["gpus"])) == ([], 1)
        engine.memory.map()
        engine.cache.resume()
        assert engine.fetch(prompt("a", 8)) == 8
    assert "released GPU" not in daemon.log.read_text()
    assert psutil.Process().num_fds() == descriptors


def test_daemon_that_restarts_during_a_sleep_gets_the_memory_only_afterwards(cuda):
    daemon = cuda.daemons.start()
    engine = cuda.vmm_rank(daemon)
    engine.cache.suspend().result(30)
    engine.memory.unmap()
    daemon.stop()
    daemon.start()
    until(lambda: not engine.client.ping().exception(30))
    assert daemon.status()["attachments"] == []
    engine.memory.map()
    engine.cache.resume()
    engine.store(prompt("a", 8))
    assert engine.fetch(prompt("a", 8)) == 8


def test_engine_that_wakes_while_there_is_no_daemon_attaches_to_the_next(cuda):
    daemon = cuda.daemons.start()
    engine = cuda.vmm_rank(daemon)
    engine.cache.suspend().result(30)
    daemon.stop()
    engine.cache.resume()
    daemon.start()
    assert engine.store(prompt("a", 8)).stored == 8


@pytest.mark.parametrize("state", ["awake", "asleep"])
def test_dead_engine_leaves_nothing_in_the_daemon(cuda, state):
    daemon = cuda.daemons.start()
    script = f"""
from support.vmm_memory import *
memory = VmmMemory(layer_extents(GAPPED))
cache = engine.client.attach(memory.tensors(), GAPPED, "model")
{"cache.suspend().result()" if state == "asleep" else ""}
"""
    cuda.worker(daemon, script).kill()
    cuda.wait_until_released(daemon)
    assert daemon.status()["gpus"] == []


def test_memory_of_the_wrong_kind_is_refused_with_the_fix(cuda):
    private = VmmMemory([range(GRANULE)], cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE)
    layout = Layout(1, 8, 1, 4096, 16)
    with Client(cuda.daemons.start().run_dir) as client:
        for memory in (private.tensors(), VmmTensors([GpuMemory(GRANULE)])):
            with pytest.raises(Unsupported, match="cannot be exported as file descriptors"):
                client.attach(memory, layout, "model")
        with pytest.raises(Unsupported, match='"gpu_export" to "fd"'):
            client.attach(private.tensors().tensors[0], layout, "model")
    private.unmap()


def test_layout_that_reaches_into_a_gap_is_refused(cuda):
    memory = VmmMemory(layer_extents(GAPPED))
    with (
        Client(cuda.daemons.start().run_dir) as client,
        pytest.raises(BadRequest, match=r"layer 1 .* outside"),
    ):
        client.attach(memory.tensors(), DENSE, "model")
    memory.unmap()


def test_most_allocations_attach_and_one_more_is_refused(simulated):
    layout = Layout(wire.MAX_ALLOCATIONS + 1, 2, 1, 64, 16, layer_stride=2 * GRANULE)
    extents = layer_extents(layout)
    memory = VmmMemory(extents)
    with Client(simulated.daemons.start("--cuda-copy=engines").run_dir) as client:
        with pytest.raises(Unsupported, match="more than 253 allocations"):
            client.attach(memory.tensors(), layout, "model")
        fitting = structs.replace(layout, layers=wire.MAX_ALLOCATIONS, total_layers=0)
        cache = client.attach(memory.tensors(extents[:-1]), fitting, "model")
        assert cache.store([b"a"], [1]).result(30).stored == 1
    memory.unmap()


@pytest.mark.parametrize(
    "function",
    ["cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"],
)
def test_failed_import_leaves_nothing_behind(simulated, function):
    daemon, memory = simulated.daemons.start(), VmmMemory(layer_extents(GAPPED))
    simulated.fail_next(function, "OUT_OF_MEMORY")
    with Client(daemon.run_dir) as client, pytest.raises(AttachFailed, match=function):
        client.attach(memory.tensors(), GAPPED, "model")
    simulated.wait_until_released(daemon)
    memory.unmap()


def test_daemon_checks_the_allocations_that_a_client_claims(simulated, daemon, monkeypatch):
    memory, describe = VmmMemory(layer_extents(GAPPED)), VmmExport.describe

    def overlapping(self):
        described, fds = describe(self)
        return structs.replace(described, allocations=described.allocations[:1] * len(fds)), fds

    monkeypatch.setattr(VmmExport, "describe", overlapping)
    with Client(daemon.run_dir) as client, pytest.raises(BadRequest, match="overlap"):
        client.attach(memory.tensors(), GAPPED, "model")
    memory.unmap()


def test_daemon_of_protocol_1_is_named_as_the_side_to_upgrade(simulated, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLD_DAEMON)
    daemon = simulated.daemons.start(variables={"PYTHONPATH": os.fspath(tmp_path)})
    memory = VmmMemory(layer_extents(GAPPED))
    with (
        Client(daemon.run_dir) as client,
        pytest.raises(VersionMismatch, match="upgrade the daemon"),
    ):
        client.attach(memory.tensors(), GAPPED, "model")
    memory.unmap()
