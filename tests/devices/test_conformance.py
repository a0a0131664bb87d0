"""What every device must do. The daemon is another process, as in production."""

import itertools
import json
import os
import signal

import numpy as np
import pytest
from support.daemons import kvd, until
from support.devices import queue_loads
from support.ranks import GUARD, LAYOUT, Rank, content, prompt

from kvd_client import AttachFailed, BadRequest, Client, Layout, TransferFailed, Unavailable
from kvd_client.wire import LayerSlice

WAYS = pytest.mark.parametrize("way", ["engines", "kernel"])


@WAYS
@pytest.mark.parametrize("head_bytes", [101, 4100, 8192])  # the kernel's three units
def test_every_order_of_axes_round_trips_into_every_other(device, way, head_bytes):
    daemon, counts, ranks = (
        device.daemons.start(f"--cuda-copy={way}"),
        {"layer": 3, "block": 8, "head": 4},
        [],
    )
    for number, order in enumerate(itertools.permutations(counts)):
        strides, extent, padding = {}, head_bytes, 48 * (number % 2)
        for axis in order:
            strides[f"{axis}_stride"] = extent + padding
            extent = (extent + padding) * counts[axis]
        ranks.append(
            device.rank(daemon, Layout(3, 8, 4, head_bytes, 16, offset=padding, **strides))
        )
    for number, writer in enumerate(ranks):
        writer.store(prompt(number, 5))
        assert [reader.fetch(prompt(number, 5)) for reader in ranks] == [5] * 6


@WAYS
def test_each_slice_of_a_load_writes_its_own_layers_and_no_other(device, way):
    daemon = device.daemons.start(f"--cuda-copy={way}")
    rank = device.rank(daemon, Layout(5, 8, 2, 4096, 16))
    rank.store(hashes := prompt("a", 3))
    hit = rank.cache.lookup(hashes, readers=99).result(30)

    def layers_by_slice(slices):
        return [rank.load_slice(hit, hashes, LayerSlice(n, slices)) for n in range(slices)]

    assert layers_by_slice(3) == [[0], [1, 2], [3, 4]]
    assert layers_by_slice(6) == [[], [0], [1], [2], [3], [4]]
    assert daemon.counter("copied_bytes")["load"] == 2 * daemon.counter("copied_bytes")["store"]
    with pytest.raises(BadRequest, match="slice 3 is not one of 3"):
        rank.load_slice(hit, hashes, LayerSlice(3, 3))
    hit.release().result(30)


@WAYS
def test_entries_pass_between_a_device_and_the_host_and_between_shares(device, way):
    daemon, hashes = device.daemons.start(f"--cuda-copy={way}", pool="64MiB"), prompt("a", 500)
    for head in range(2):
        device.rank(daemon, Layout(4, 512, 1, 8192, 16, first_head=head, total_heads=2)).store(
            hashes
        )
    with Rank(daemon) as host:
        assert host.fetch(hashes) == 500
        host.store(prompt("b", 500))
    assert (
        device.rank(daemon, Layout(3, 512, 2, 8192, 16, first_layer=1, total_layers=4)).fetch(
            prompt("b", 500)
        )
        == 500
    )


@WAYS
def test_adjacent_blocks_fill_the_whole_pool(device, way):
    """Copies merge, but not across the pool's chunks. The pool is no whole number of pages."""
    layout = Layout(4, 512, 2, 8192, 16, layer_stride=16384, block_stride=65536)
    engine, hashes = (
        device.rank(device.daemons.start(f"--cuda-copy={way}", pool=(12 << 20) + 100), layout),
        prompt("a", 192),
    )
    for number, block_hash in enumerate(hashes):
        engine.pages[number] = content(block_hash, layout)
    engine.flush()
    assert engine.cache.store(hashes, range(192)).result().stored == 192
    engine.load(engine.cache.lookup(hashes[20:]).result(), hashes[20:])


@pytest.mark.parametrize(("layers", "beyond"), [(2, 4096), (4, -4096)])
def test_layers_about_as_far_apart_as_a_2d_copy_can_step(cuda, layers, beyond):
    stride = (2 << 30 if cuda.kind == "gpu" else 1 << 20) + beyond
    daemon = cuda.daemons.start("--cuda-copy=engines")
    engine = cuda.rank(daemon, Layout(layers, 8, 1, 65536, 16, layer_stride=stride))
    engine.store(prompt("a", 5))
    assert engine.fetch(prompt("a", 5)) == 5


def test_small_rows_get_the_kernel_and_large_ones_the_engines(cuda):
    daemon = cuda.daemons.start()
    for row in (512, 65536):
        cuda.rank(daemon, Layout(4, 8, 1, row, 16))
    assert sorted(
        (each["entry_bytes"], each["copies"]) for each in daemon.status()["attachments"]
    ) == [
        (4 * 512, "kernel"),
        (4 * 65536, "engines"),
    ]


def test_store_waits_for_a_kernel_that_writes_late(cuda):
    engine, hashes = cuda.rank(cuda.daemons.start()), prompt("a", 8)
    engine.write(prompt("stale", 512))
    for number, block_hash in enumerate(hashes):
        engine.pages[number] = content(block_hash, LAYOUT)
    engine.flush_late()
    stores = [
        engine.cache.store([block_hash], [number]) for number, block_hash in enumerate(hashes)
    ]
    assert not stores[-1].wait(0.3)
    assert engine.peek(hashes) == 0
    engine.open_gate()
    assert [each.result(30).stored for each in stores] == [1] * 8
    assert engine.fetch(hashes) == 8


def test_late_zeroing_cannot_wipe_a_load(cuda):
    engine, hashes = cuda.rank(cuda.daemons.start()), prompt("a", 1)
    engine.store(hashes)
    engine.bytes[:] = 0
    engine.flush_late()
    load = engine.cache.load(engine.cache.lookup(hashes).result(), [3])
    load.wait(0.3)
    engine.open_gate()
    load.result(30)
    engine.refresh()
    assert np.array_equal(engine.pages[3], content(hashes[0], LAYOUT))


def test_fence_that_never_fires_blocks_nobody_else_and_times_out(cuda):
    daemon = cuda.daemons.start("--fence-timeout=4s")
    engine = cuda.rank(daemon)
    cuda.worker(daemon, 'engine.flush_late()\nengine.cache.store(prompt("stuck", 5), range(5))')
    until(lambda: daemon.status()["jobs"])
    engine.store(prompt("a", 5))
    assert (engine.fetch(prompt("a", 5)), daemon.status()["jobs"]) == (5, 1)
    until(lambda: daemon.counter("refusals")["transfer"])
    assert daemon.status()["pool"]["entries"] == 5


@pytest.mark.parametrize(
    "moment", ["before first use", "in mid-copy", "with a fence pending", "with a child alive"]
)
def test_dead_workers_mapping_goes_and_its_blocks_stay(device, moment):
    stored = 'engine.store(prompt("a", 200))\n'
    late = "engine.flush_late()\n" if device.kind != "host" else ""
    script = {
        "before first use": "",
        "in mid-copy": "queue_loads(engine)[0].result()",
        "with a fence pending": (
            f'{stored}{late}engine.cache.store(prompt("b", 5), engine.block_ids(5))'
        ),
        "with a child alive": (
            f"{stored}import os, sys\nif not os.fork():\n    sys.stdin.read()\n    os._exit(0)"
        ),
    }[moment]
    daemon = device.daemons.start()
    os.kill(device.worker(daemon, script).pid, signal.SIGKILL)
    device.wait_until_released(daemon)
    successor = device.rank(daemon)
    assert successor.fetch(prompt("a", 200)) == (200 if script else 0)
    if late:
        assert successor.peek(prompt("b", 5)) == 0


def test_daemon_killed_in_mid_load_writes_nothing_after_the_failure_is_reported(device):
    daemon = device.daemons.start()
    loads = queue_loads(engine := device.rank(daemon))
    loads[0].result(30)
    daemon.kill()
    if device.kind != "host":  # where a dead process's copies can still be running
        assert not loads[-1].wait(0.2)
    with pytest.raises(Unavailable):
        loads[-1].result(30)
    engine.bytes[:] = GUARD
    engine.flush()
    daemon.start()
    engine.refresh()
    assert (engine.bytes == GUARD).all()
    engine.store(prompt("b", 5))
    assert engine.fetch(prompt("b", 5)) == 5


def test_detach_ends_queued_copies(device):
    daemon = device.daemons.start()
    loads = queue_loads(engine := device.rank(daemon))
    engine.cache.close().result(60)
    assert isinstance(loads[-1].exception(30), TransferFailed)
    until(lambda: not daemon.status()["gpus"])


def test_gpu_is_reported_while_in_use(cuda):
    daemon = cuda.daemons.start()
    assert daemon.status()["gpus"] == []
    cuda.rank(daemon)
    (gpu,) = daemon.status()["gpus"]
    assert gpu["context_bytes"] > 0
    assert f'kvd_gpu_context_bytes{{gpu="{gpu["uuid"]}"}}' in daemon.get("/metrics")
    assert f"on {gpu['uuid']}, copied by" in kvd("status", "--run-dir", daemon.run_dir).stdout
    for flags, variables, message in [
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "is not visible to the daemon"),
        ([f"--exclude-gpu={gpu['uuid'].upper()}"], {}, "exclude_gpu"),
    ]:
        with pytest.raises(AttachFailed, match=message):
            cuda.rank(cuda.daemons.start(*flags, variables=variables))


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["gpu"], indirect=True)
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_tensors_of_real_libraries_attach(cuda, library):
    module, layout = pytest.importorskip(library), Layout(4, 8, 1, 65536, 16)
    if library == "torch" and not module.version.cuda:
        pytest.skip("this torch is built for the CPU")
    tensor = module.zeros(
        (5, 8, 32768), dtype=module.float16, **({"device": "cuda"} if library == "torch" else {})
    )[1:]
    with Client(cuda.daemons.start().run_dir) as client:
        cache = client.attach(tensor, layout, "model")
        tensor[:, 2] = 7
        cache.store([b"a"], [2]).result()
        cache.load(cache.lookup([b"a"]).result(), [5]).result()
        assert bool((tensor[:, 5] == 7).all()) and not bool(tensor[:, 6].any())


@pytest.mark.gpu
@pytest.mark.parametrize("cuda", ["gpu"], indirect=True)
def test_bench_runs(cuda):
    result = kvd("bench", "--device=cuda", "--blocks=16", "--rounds=1", "--json")
    assert len(json.loads(result.stdout)["results"]) == 10, result.stderr
