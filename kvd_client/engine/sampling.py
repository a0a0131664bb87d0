"""The digest of a weights file, from samples of its tensors.

The digest is part of the names of entries that users have stored, so it must never change.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_SAMPLE_BYTES = 4096
_SAMPLES = 4  # of each tensor: its start, its end, and evenly between
_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_TENSORS_AT_ONCE = 256
_THREADS = 16  # most of the time goes to waiting for a disk or a file server


def digest_each(paths: list[Path]) -> dict[Path, bytes]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(paths, threads.map(_digest, paths), strict=True))


def combine(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(path: Path) -> bytes:
    """Samples every tensor of a safetensors file, and reads any other file whole."""
    with path.open("rb") as file:
        if path.suffix != ".safetensors":
            return hashlib.file_digest(file, "sha256").digest()
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _LONGEST_HEADER:
            raise ValueError(f"{path} is not a safetensors file")
        header = file.read(header_bytes)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        digest = hashlib.sha256(header)
        tensors = json.loads(header)
        spans = [tensors[name]["data_offsets"] for name in tensors if name != "__metadata__"]
        for first in range(0, len(spans), _TENSORS_AT_ONCE):
            samples = _samples(
                file.fileno(), 8 + len(header), spans[first : first + _TENSORS_AT_ONCE]
            )
            digest.update(b"".join(samples))
        return digest.digest()


def _samples(fd: int, data_offset: int, spans: list[list[int]]) -> Iterator[bytes]:
    for start, end in spans:
        length = min(_SAMPLE_BYTES, end - start)
        offsets = [(end - start - length) * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
        if end - start <= _SAMPLES * _SAMPLE_BYTES:  # the samples overlap
            whole = os.pread(fd, end - start, data_offset + start)
            yield from (whole[offset : offset + length] for offset in offsets)
        else:
            yield from (os.pread(fd, length, data_offset + start + offset) for offset in offsets)
