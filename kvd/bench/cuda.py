"""`kvd bench --device cuda`: measures stores and loads for an engine in GPU memory.

It tries the copy engines and the copy kernel at several row sizes. The baseline is one large copy
between the GPU and pinned memory. It also measures how much the copies slow down a matmul loop.
"""

import json
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypedDict

import cupy
import numpy as np
from rich.console import Console
from rich.table import Table

from kvd.config.errors import StartError
from kvd.config.units import format_size
from kvd_client import Cache, KvdError, Layout
from kvd_client.driver import CudaError, call

from . import launch
from .figures import Summary, Timing, summarize, table_cells
from .gpu_memory import GpuMemory, use_gpu
from .workload import new_hashes, pool_size, require_memory

_METHODS = ("engines", "kernel")
_ROW_SIZES = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20]
_MATRIX_SIZE = 4096
_MATMULS_PER_ROUND = 50


class _Round(NamedTuple):
    store: Timing
    load: Timing


class _Result(TypedDict):
    """The figures for one copy method and row size, as they appear in the JSON report."""

    way: str
    row_bytes: int
    store: Summary
    load: Summary
    matmul_slowdown: float | None


def run(blocks: int, layers: int, row_bytes: int, rounds: int, *, as_json: bool) -> None:
    """Move about `blocks * layers * row_bytes` bytes at every row size.

    The total is rounded up to whole blocks of the largest row size, and is the same for all sizes.
    """
    largest_block = layers * max(_ROW_SIZES)
    nbytes = math.ceil(blocks * layers * row_bytes / largest_block) * largest_block
    require_memory(4 * nbytes, "lower --blocks")
    try:
        with use_gpu() as device:
            gpu = call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
            bench = _Bench(nbytes, layers, rounds)
            results = [bench.measure(method, size) for method in _METHODS for size in _ROW_SIZES]
    except CudaError as error:
        raise StartError(
            f"cannot use the first GPU ({error}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        ) from None
    if as_json:
        report = {
            "gpu": gpu,
            "bytes": nbytes,
            "layers": layers,
            "rounds": rounds,
            "results": results,
        }
        print(json.dumps(report, indent=2))
        return
    print(
        f"{gpu}: {format_size(nbytes)} in blocks of {layers} layers at random ids, "
        "every byte checked."
    )
    print(
        f"Medians of {rounds} rounds. "
        "The last column is a matmul loop's time beside the copies, over its time alone."
    )
    _print_table(results)


def _print_table(results: list[_Result]) -> None:
    table = Table("way", "row", "path", "kvd", "baseline", "", "ratio", "range", "matmul", box=None)
    for result in results:
        row_size = format_size(result["row_bytes"])
        slowdown = f"{result['matmul_slowdown']:.2f}x" if result["matmul_slowdown"] else ""
        table.add_row(result["way"], row_size, "store", *table_cells(result["store"]), "")
        table.add_row(result["way"], row_size, "load", *table_cells(result["load"]), slowdown)
    Console(width=120).print(table)
    if not results[0]["matmul_slowdown"]:
        print("The matmul was left out: it needs cuBLAS, which CuPy's `ctk` extra installs.")


class _Bench:
    def __init__(self, nbytes: int, layers: int, rounds: int) -> None:
        self._layers = layers
        self._rounds = rounds
        self._random = np.random.default_rng()
        self._memory = GpuMemory(nbytes)
        self._content = self._random.bit_generator.random_raw(nbytes // 8).view(np.uint8)

    def measure(self, method: str, row_bytes: int) -> _Result:
        """Measure one copy method at one row size, with a daemon of its own."""
        nbytes = len(self._content)
        blocks = nbytes // self._layers // row_bytes
        layout = Layout(self._layers, blocks, heads=1, head_bytes=row_bytes, block_tokens=16)
        largest_block = self._layers * max(_ROW_SIZES)
        pool_bytes = pool_size(nbytes // largest_block, largest_block)
        with (
            launch.scratch() as scratch,
            launch.daemon(scratch / "a", pool_bytes, f"--cuda-copy={method}") as client,
        ):
            cache = client.attach(self._memory, layout, "bench")
            self._round(cache, layout)  # The first round is a warm-up.
            measured = [self._round(cache, layout) for _ in range(self._rounds)]
            return _Result(
                way=method,
                row_bytes=row_bytes,
                store=summarize([timings.store for timings in measured], "pinned copy", nbytes),
                load=summarize([timings.load for timings in measured], "pinned copy", nbytes),
                matmul_slowdown=self._matmul_slowdown(cache, layout),
            )

    def _round(self, cache: Cache, layout: Layout) -> _Round:
        """Store every block, load it back to another position, and check the bytes."""
        hashes = new_hashes(layout.blocks)
        sources = self._shuffled_block_ids(layout)
        targets = self._shuffled_block_ids(layout)
        self._memory.host[:] = self._content
        upload = _seconds(self._memory.upload)
        store = _seconds(lambda: cache.store(hashes, sources).result())
        load = _seconds(lambda: cache.load(cache.lookup(hashes).result(), targets).result())
        download = _seconds(self._memory.download)

        shape = (layout.layers, layout.blocks, -1)
        loaded = self._memory.host.reshape(shape)
        stored = self._content.reshape(shape)
        for layer in range(layout.layers):
            if not np.array_equal(loaded[layer][targets], stored[layer][sources]):
                raise KvdError("a loaded block differs from what was stored")
        return _Round(store=Timing(store, download), load=Timing(load, upload))

    def _matmul_slowdown(self, cache: Cache, layout: Layout) -> float | None:
        """Return a matmul loop's time during copies divided by its time alone.

        Return None if cuBLAS is not installed.
        """
        block_ids = self._shuffled_block_ids(layout)
        matmuls = self._rounds * _MATMULS_PER_ROUND
        with ThreadPoolExecutor(1) as thread:
            try:
                alone = thread.submit(_matmul_seconds, matmuls).result()
            except ImportError:
                return None
            during_copies = thread.submit(_matmul_seconds, matmuls)
            while not during_copies.done():
                hashes = new_hashes(layout.blocks)
                cache.store(hashes, block_ids).result()
                cache.load(cache.lookup(hashes).result(), block_ids).result()
        return during_copies.result() / alone

    def _shuffled_block_ids(self, layout: Layout) -> list[int]:
        block_ids: list[int] = self._random.permutation(layout.blocks).tolist()
        return block_ids


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _matmul_seconds(count: int) -> float:
    """Time `count` matmuls on a stream of their own, for which the copies' fences do not wait."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # Zeros would draw less power than real data, and so run faster.
        shape = (_MATRIX_SIZE, _MATRIX_SIZE)
        matrix = cupy.asarray(np.random.default_rng().random(shape, np.float32))
        product = cupy.empty(shape, cupy.float32)

        def multiply(times: int) -> None:
            for _ in range(times):
                cupy.matmul(matrix, matrix, out=product)
            stream.synchronize()

        multiply(1)  # The first call loads cuBLAS.
        return _seconds(lambda: multiply(count))
