"""`kvd bench --device cuda`: both ways of copying, beside one large pinned copy, and what they cost a matmul."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from rich.console import Console
from rich.table import Table

from kvd_client import Cache, KvdError, Layout
from kvd_client.driver import CudaError, call

from ..errors import StartError
from ..units import format_size
from . import launch
from .figures import cells, summary
from .gpu_memory import GpuMemory, use_gpu
from .workload import new_hashes, pool_size, require_memory

_WAYS = ("engines", "kernel")
_ROWS = [4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20]
_MATRIX = 4096
_MATMULS = 50  # a round


def run(blocks: int, layers: int, row_bytes: int, rounds: int, *, as_json: bool) -> None:
    """The arguments give the bytes to move; each size of row gets as many blocks as make that up."""
    largest = layers * _ROWS[-1]
    nbytes = -(-blocks * layers * row_bytes // largest) * largest
    require_memory(4 * nbytes, "lower --blocks")
    try:
        with use_gpu() as device:
            name = call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
            bench = _Bench(nbytes, layers, rounds)
            results = [result for way in _WAYS for result in bench.run(way)]
    except CudaError as error:
        raise StartError(
            f"cannot use the first GPU ({error}); check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        ) from None
    if as_json:
        print(
            json.dumps(
                {
                    "gpu": name,
                    "bytes": nbytes,
                    "layers": layers,
                    "rounds": rounds,
                    "results": results,
                },
                indent=2,
            )
        )
        return
    print(
        f"{name}: {format_size(nbytes)} in blocks of {layers} layers at random ids, every byte checked."
    )
    print(
        f"Medians of {rounds} rounds. The last column is a matmul loop's time beside the copies, over its time alone."
    )
    table = Table("way", "row", "path", "kvd", "baseline", "", "ratio", "range", "matmul", box=None)
    for each in results:
        for path in ("store", "load"):
            slowdown = (
                f"{each['matmul_slowdown']:.2f}x"
                if path == "load" and each["matmul_slowdown"]
                else ""
            )
            table.add_row(
                each["way"], format_size(each["row_bytes"]), path, *cells(each[path]), slowdown
            )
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

    def run(self, way: str) -> list[dict[str, Any]]:
        results, nbytes = [], len(self._content)
        largest = self._layers * _ROWS[-1]
        for row in _ROWS:
            layout = Layout(
                self._layers,
                nbytes // self._layers // row,
                heads=1,
                head_bytes=row,
                block_tokens=16,
            )
            pool = pool_size(nbytes // largest, largest)
            with (
                launch.scratch() as scratch,
                launch.daemon(scratch / "a", pool, f"--cuda-copy={way}") as client,
            ):
                cache = client.attach(self._memory, layout, "bench")
                stores, loads = zip(
                    *[self._round(cache, layout) for _ in range(1 + self._rounds)][1:], strict=True
                )
                results.append(
                    {
                        "way": way,
                        "row_bytes": row,
                        "store": summary(list(stores), "pinned copy", nbytes),
                        "load": summary(list(loads), "pinned copy", nbytes),
                        "matmul_slowdown": self._slowdown(cache, layout),
                    }
                )
        return results

    def _round(
        self, cache: Cache, layout: Layout
    ) -> tuple[tuple[float, float], tuple[float, float]]:
        memory, hashes = self._memory, new_hashes(layout.blocks)
        sources, targets = (self._random.permutation(layout.blocks).tolist() for _ in range(2))
        memory.host[:] = self._content
        up = _seconds(memory.upload)
        store = _seconds(lambda: cache.store(hashes, sources).result())
        load = _seconds(lambda: cache.load(cache.lookup(hashes).result(), targets).result())
        down = _seconds(memory.download)
        shape = (layout.layers, layout.blocks, -1)
        for after, before in zip(
            memory.host.reshape(shape), self._content.reshape(shape), strict=True
        ):
            if not np.array_equal(after[targets], before[sources]):
                raise KvdError("a loaded block differs from what was stored")
        return (store, down), (load, up)

    def _slowdown(self, cache: Cache, layout: Layout) -> float | None:
        block_ids = self._random.permutation(layout.blocks).tolist()
        with ThreadPoolExecutor(1) as thread:
            try:
                alone = thread.submit(_matmul_seconds, self._rounds * _MATMULS).result()
            except ImportError:  # of cuBLAS
                return None
            beside = thread.submit(_matmul_seconds, self._rounds * _MATMULS)
            while not beside.done():
                cache.store(hashes := new_hashes(layout.blocks), block_ids).result()
                cache.load(cache.lookup(hashes).result(), block_ids).result()
        return beside.result() / alone


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _matmul_seconds(count: int) -> float:
    """On a stream of its own, which the copies' fences do not wait for."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        matrix, product = (cupy.zeros((_MATRIX, _MATRIX), cupy.float32) for _ in range(2))

        def multiply(times: int) -> None:
            for _ in range(times):
                cupy.matmul(matrix, matrix, out=product)
            stream.synchronize()

        multiply(1)  # loads cuBLAS
        return _seconds(lambda: multiply(count))
