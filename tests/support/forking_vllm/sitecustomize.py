"""With this directory on PYTHONPATH, a vLLM server forks its engine and worker, to import once."""

import sys

if "vllm.entrypoints.cli.main" in sys.orig_argv:
    import multiprocessing

    _fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: _fork
