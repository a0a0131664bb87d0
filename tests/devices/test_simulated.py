"""What only the simulated GPU can show: faults on demand, a second GPU, and the calls made."""

import json
import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import cupy
import pytest
import torch
from msgspec import structs
from support import simulated_gpu
from support.daemons import kvd, until
from support.devices import TESTS, GpuRank, queue_loads
from support.ranks import LAYOUT, prompt

from kvd.bench import cuda as cuda_bench
from kvd.bench.gpu_memory import GpuMemory, use_gpu
from kvd.devices.cuda.kernel import compile_for
from kvd_client import (
    AttachFailed,
    BadRequest,
    Client,
    Layout,
    TransferFailed,
    Unavailable,
    Unsupported,
)
from kvd_client.cuda import CudaExport
from kvd_client.driver import CudaError, call, cu

NEAR = Layout(4, 8, 2, 8192, 16)  # within the pitch limit
SOLID = Layout(4, 64, 2, 8192, 16, layer_stride=16384, block_stride=65536)


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_kernel_compiles(architecture):
    assert b"copy_rectangles" in compile_for(architecture)


@pytest.mark.parametrize(
    ("layout", "driver", "copies"),
    [
        (NEAR, "12090", {"cuMemcpy2DAsync": 8}),
        (SOLID, "12090", {"cuMemcpyAsync": 1}),
        (LAYOUT, "12090", {"cuMemcpyBatchAsync": 1}),
        (LAYOUT, "12040", {"cuMemcpyAsync": 32}),
    ],
)
def test_engines_get_as_few_calls_as_the_layout_allows(simulated, layout, driver, copies):
    daemon = simulated.daemons.start("--cuda-copy=engines", variables={"SIMULATED_DRIVER": driver})
    engine, hashes = simulated.rank(daemon, layout), prompt("a", 8)
    engine.block_ids = lambda count: list(range(count))
    engine.store(hashes)
    assert {
        name: count for name, count in simulated.state(daemon)["calls"].items() if "Memcpy" in name
    } == copies
    assert engine.fetch(hashes) == 8


def test_allocation_and_fences_are_opened_once(simulated):
    daemon = simulated.daemons.start()
    engine = simulated.rank(daemon, NEAR)
    engine.client.attach(engine, NEAR, "second group").close().result()
    for number in range(20):
        engine.store(prompt(number, 2))
    calls = simulated.state(daemon)["calls"]
    assert (calls["cuIpcOpenMemHandle"], calls["cuIpcOpenEventHandle"]) == (1, 2)


def test_daemon_stays_healthy_and_logs_progress_while_it_pins(simulated):
    daemon = simulated.daemons.start()
    (stall := simulated.directory / "stall-pinning").touch()
    engine = simulated.rank(daemon, NEAR, required=False, timeout=1)
    store = engine.cache.store(prompt("a", 2), engine.write(prompt("a", 2)))
    until(lambda: simulated.state(daemon)["calls"].get("cuMemHostRegister"))
    assert daemon.get("/healthz") == "ok\n"
    assert not store.done()
    stall.unlink()
    assert store.result(30).stored == 2
    assert "pinning the pool: 8 MiB of 16 MiB" in daemon.log.read_text()


def test_pinning_passes_to_the_gpu_that_stays_while_it_copies(simulated):
    daemon = simulated.daemons.start(pool="64MiB")
    first = simulated.rank(daemon)
    first.store(prompt("a", 400))
    assert simulated.state(daemon)["contexts"] == [0]
    with use_gpu(1), GpuRank(daemon) as second:
        assert simulated.state(daemon)["contexts"] == [0, 1]
        first.client.close()
        while len(daemon.status()["gpus"]) == 2:
            assert second.fetch(prompt("a", 400)) == 400
        assert (simulated.state(daemon)["contexts"], simulated.state(daemon)["pinned"]) == (
            [1],
            64 << 20,
        )
        assert second.fetch(prompt("a", 400)) == 400


def test_dead_workers_mapping_does_not_wait_behind_a_busy_engine(simulated):
    daemon = simulated.daemons.start()
    busy = simulated.rank(daemon)
    loads = queue_loads(busy)
    script = (
        'engine.cache.load(engine.cache.lookup(prompt("a", 5)).result(), range(5))\n'
        "engine.client.ping().result()"
    )
    simulated.worker(daemon, script).kill()
    until(lambda: simulated.state(daemon)["calls"].get("cuIpcCloseMemHandle"))
    assert not loads[-1].done()


def test_gpu_tests_need_no_torch_and_fail_without_a_gpu():
    script = """
import sys, pytest
sys.modules.update(dict.fromkeys(["torch", "vllm", "hypothesis", "libucx"]))
sys.exit(pytest.main(["-m", "gpu", "-k", "zeroing"]))
"""
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=TESTS.parent, env=variables, capture_output=True
    )
    assert result.returncode == 1
    assert b"no usable GPU" in result.stdout


def test_gpu_can_be_excluded_by_index(simulated):
    daemon = simulated.daemons.start("--exclude-gpu=0")
    with pytest.raises(AttachFailed, match=r"GPU 0 .* exclude_gpu"):
        simulated.rank(daemon)
    with use_gpu(1), GpuRank(daemon, NEAR):
        assert simulated.state(daemon)["contexts"] == [1]


@pytest.mark.parametrize(
    ("function", "status", "claim", "message"),
    [
        ("cuIpcOpenMemHandle", "INVALID_CONTEXT", "pid", "both have PID"),
        ("cuIpcOpenEventHandle", "MAP_FAILED", "shm_device", "do not share /dev/shm"),
        ("cuIpcOpenEventHandle", "MAP_FAILED", "uid", "run both as one user"),
        ("cuIpcOpenMemHandle", "INVALID_HANDLE", None, "Did the engine exit"),
        ("cuDevicePrimaryCtxRetain", "OUT_OF_MEMORY", None, "Leave 1 GiB of it free"),
        ("cuMemHostRegister", "OUT_OF_MEMORY", None, "cannot pin the pool"),
        ("cuModuleLoadData", "INVALID_IMAGE", None, "the copy kernel"),
    ],
)
def test_failed_attach_names_its_likely_cause_and_the_next_one_works(
    simulated, monkeypatch, function, status, claim, message
):
    daemon, describe = simulated.daemons.start("--cuda-copy=kernel"), CudaExport.describe
    claims = {claim: daemon.process.pid} if claim else {}
    simulated.fail_next(function, status)
    with monkeypatch.context() as patch, Client(daemon.run_dir) as client:
        patch.setattr(
            CudaExport, "describe", lambda self: (structs.replace(describe(self)[0], **claims), [])
        )
        with pytest.raises(AttachFailed, match=message):
            client.attach(GpuMemory(NEAR.nbytes), NEAR, "model")
    simulated.wait_until_released(daemon)
    assert simulated.rank(daemon, NEAR).store(prompt("a", 2)).stored == 2


def test_small_rows_fall_back_to_the_engines_without_the_kernel(simulated):
    daemon = simulated.daemons.start()
    simulated.fail_next("cuModuleLoadData", "INVALID_IMAGE")
    engine = simulated.rank(daemon, Layout(4, 8, 1, 512, 16))
    engine.store(prompt("a", 2))
    assert engine.fetch(prompt("a", 2)) == 2
    assert "using copy engines for small rows" in daemon.log.read_text()


def test_memory_that_cannot_be_exported_is_refused_with_the_fix(simulated, daemon):
    memory = GpuMemory(NEAR.nbytes)
    strided = SimpleNamespace(
        __cuda_array_interface__=memory.__cuda_array_interface__ | {"strides": (2,)}
    )
    with Client(daemon.run_dir) as client:
        simulated.fail_next("cuIpcGetMemHandle", "INVALID_VALUE")
        with pytest.raises(Unsupported, match="expandable_segments"):
            client.attach(memory, NEAR, "model")
        with pytest.raises(BadRequest, match="contiguous"):
            client.attach(strided, NEAR, "model")


def test_daemon_checks_what_a_client_claims(simulated, daemon, monkeypatch):
    engine, describe = simulated.rank(daemon, NEAR), CudaExport.describe
    monkeypatch.setattr(CudaExport, "fence", lambda *_: None)
    with pytest.raises(BadRequest, match="needs a fence"):
        engine.store(prompt("a", 1))
    monkeypatch.setattr(CudaExport, "fence", lambda *_: bytes(64))
    with pytest.raises(TransferFailed, match="cuIpcOpenEventHandle"):
        engine.store(prompt("a", 1))
    monkeypatch.setattr(
        CudaExport, "describe", lambda self: (structs.replace(describe(self)[0], offset=4096), [])
    )
    with pytest.raises(BadRequest, match="the allocation has"):
        engine.client.attach(engine, NEAR, "model")


@pytest.mark.parametrize(
    ("way", "function"), [("engines", "cuMemcpy2DAsync"), ("kernel", "cuLaunchKernel")]
)
def test_cuda_error_fails_only_its_job(simulated, way, function):
    engine, hashes = (
        simulated.rank(simulated.daemons.start(f"--cuda-copy={way}"), NEAR),
        prompt("a", 4),
    )
    simulated.fail_next(function, "INVALID_VALUE")
    with pytest.raises(TransferFailed, match=function):
        engine.store(hashes)
    assert engine.peek(hashes) == 0
    engine.store(hashes)
    simulated.fail_next(function, "INVALID_VALUE")
    with pytest.raises(TransferFailed, match=function):
        engine.fetch(hashes)
    assert engine.fetch(hashes) == 4


def test_ruined_context_ends_the_daemon_for_its_supervisor(simulated):
    daemon = simulated.daemons.start()
    engine = simulated.rank(daemon, NEAR)
    simulated.fail_next("cuMemcpy2DAsync", "ILLEGAL_ADDRESS")
    with pytest.raises(Unavailable):
        engine.store(prompt("a", 2))
    assert daemon.process.wait(30) == os.EX_SOFTWARE
    assert "is ruined" in daemon.log.read_text()
    daemon.exit_codes.add(os.EX_SOFTWARE)
    daemon.start()
    assert engine.store(prompt("a", 2)).stored == 2


def test_clean_stop_fails_copies_without_the_wait(simulated, daemon, monkeypatch):
    monkeypatch.setattr(CudaExport, "afterlife", 600)
    engine = simulated.rank(daemon, NEAR)
    daemon.freeze()
    daemon.process.terminate()
    stores = [engine.cache.store(prompt(number, 2), [0, 1]) for number in range(500)]
    daemon.thaw()
    assert all(each.wait(30) for each in stores)
    assert daemon.process.wait(30) == 0


def test_torch_tensor_is_fenced_on_its_current_stream_from_any_thread(
    simulated, daemon, monkeypatch
):
    memory, gate, stream = GpuMemory(NEAR.nbytes), GpuMemory(4), call("cuStreamCreate", 1)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=int(stream))
    )
    with Client(daemon.run_dir) as client:
        cache, stores = (
            client.attach(simulated_gpu.as_tensor(memory).view(torch.bfloat16), NEAR, "model"),
            [],
        )
        call("cuStreamWaitValue32", stream, gate.host_address, 1, 0)
        (thread := threading.Thread(target=lambda: stores.append(cache.store([b"a"], [0])))).start()
        thread.join()
        assert not stores[0].wait(0.3)
        gate.host[0] = 1
        assert stores[0].result(30).stored == 1


def test_bench_measures_both_ways_at_every_row_size(simulated, monkeypatch, capsys):
    products = []
    monkeypatch.setattr(
        cupy.cuda,
        "Stream",
        lambda non_blocking: nullcontext(SimpleNamespace(synchronize=lambda: None)),
    )
    monkeypatch.setattr(cupy, "asarray", lambda array: array.shape)
    monkeypatch.setattr(cupy, "empty", lambda shape, dtype: shape)
    monkeypatch.setattr(cupy, "matmul", lambda a, b, out: products.append(a))
    cuda_bench.run(blocks=1, layers=2, row_bytes=1 << 20, rounds=1, as_json=True)
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(each["way"], each["row_bytes"] >> 10) for each in results] == [
        (way, row) for way in ("engines", "kernel") for row in (4, 16, 64, 256, 1024)
    ]
    assert all(
        each["load"]["ratio"] > 0 < each["store"]["ratio"] and each["matmul_slowdown"] > 0
        for each in results
    )
    assert products


def test_bench_without_a_gpu_says_so():
    result = kvd(
        "bench", "--device=cuda", "--blocks=1", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.stderr.startswith("kvd: cannot use the first GPU")


def test_simulation_enforces_cudas_rules(simulated):
    memory, plain = GpuMemory(4 << 20), bytearray(64)
    wide = cu.CUDA_MEMCPY2D()
    wide.srcMemoryType, wide.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, memory.host_address
    wide.dstMemoryType, wide.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, memory.address
    wide.WidthInBytes, wide.Height, wide.srcPitch, wide.dstPitch = (
        8,
        2,
        8,
        simulated_gpu.driver.MAX_PITCH + 1,
    )
    for arguments in [
        ("cuMemcpy2DAsync", wide, 1),
        ("cuMemcpyAsync", memory.address, id(plain), 8, 1),
        ("cuMemcpyAsync", memory.address, memory.host_address + 8, 4 << 20, 1),
    ]:
        with pytest.raises(CudaError):
            call(*arguments)
    (thread := threading.Thread(target=lambda: cu.cuStreamCreate(1))).start()
    thread.join()
    gate = GpuMemory(4)
    call("cuStreamWaitValue32", 1, gate.host_address, 1, 0)
    call("cuMemcpyAsync", memory.address, memory.host_address, 8, 1)
    call("cuMemHostUnregister", memory.host_address)
    gate.host[0] = 1
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        call("cuStreamSynchronize", 1)
    lines = (violations := simulated.directory / "violations").read_text().splitlines()
    violations.unlink()
    for line, rule in zip(
        lines, ["pitch", "unpinned", "registration", "no live context", "closed"], strict=True
    ):
        assert rule in line
    if not simulated_gpu.has_real_driver():
        with pytest.raises(TypeError):
            cu.cuMemcpyBatchAsync(
                [1], [2], [8], 1, [cu.CUmemcpyAttributes()], [0], 1, 5
            )  # the real bindings want CUdeviceptr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "ok    cupy"),
        ({"SIMULATED_DRIVER": "11080"}, "FAIL  cupy       it is for CUDA"),
        ({"SIMULATED_COMPUTE_MODE": "3"}, "--compute-mode=DEFAULT"),
        (
            {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "all"},
            "FAIL  gpu        the driver gives no GPU",
        ),
    ],
)
def test_doctor_checks_driver_gpus_and_cupy(simulated, tmp_path, variables, expected):
    result = kvd("doctor", f"--run-dir={tmp_path}", "--pool-size=1MiB", env=os.environ | variables)
    assert expected in result.stdout
    assert result.returncode == bool(variables)


def test_kernel_compiles_with_no_writable_home():
    script = "from kvd.devices.cuda.kernel import compile_for; compile_for(90)"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("CUPY_")}
    subprocess.run(
        [sys.executable, "-c", script], env=variables | {"HOME": "/proc/none"}, check=True
    )


def test_daemon_that_requires_a_gpu_is_ready_once_the_driver_works(simulated):
    simulated.fail_next("cuInit", "NO_DEVICE")
    daemon = simulated.daemons.start("--require-gpu", "--exclude-gpu=1")
    until(lambda: daemon.status()["usable_gpus"] == 1, 60)
    assert "the driver gives no GPU (cuInit: CUDA_ERROR_NO_DEVICE)" in daemon.log.read_text()
    assert daemon.get("/readyz") == "ready\n"
    assert "kvd_gpu_missing 0.0" in daemon.get("/metrics")
