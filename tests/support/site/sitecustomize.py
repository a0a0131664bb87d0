"""With this and tests/ on PYTHONPATH, pool chunks are small and a GPU can be simulated."""

import os

from kvd.devices import pool

pool.CHUNK_BYTES = 4 << 20  # so that a small pool has several registrations

if "SIMULATED_GPU" in os.environ:
    from support import simulated_gpu

    simulated_gpu.install(setattr)
