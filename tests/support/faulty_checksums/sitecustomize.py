"""With this directory on PYTHONPATH, one checksum fails each time that $CHECKSUM_FAULT is made."""

import os
import threading

import xxhash

_real = xxhash.xxh3_64_intdigest


def _checksum(*arguments):
    if threading.current_thread() is threading.main_thread():  # which hashes only keys
        return _real(*arguments)
    try:
        os.unlink(os.environ["CHECKSUM_FAULT"])
    except FileNotFoundError:
        return _real(*arguments)
    raise MemoryError


xxhash.xxh3_64_intdigest = _checksum
