"""Starts real daemons on loopback, for the demo and the benchmark."""

import ctypes
import importlib.util
import os
import random
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from kvd.config.errors import StartError
from kvd_client import Client, Unavailable

_PR_SET_PDEATHSIG = 1
_PORTS = range(20000, 29000)
_START_TIMEOUT = 120
_STOP_TIMEOUT = 30


def free_port() -> int:
    """A loopback port that is still free when a server that is slow to start comes to bind it.

    It lies below the range from which Linux gives out ports by itself. An abstract socket claims it
    against other callers, in any process, until this process ends.
    """
    for port in random.sample(_PORTS, len(_PORTS)):
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0kvd-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            claim.detach()
            return port
    raise StartError(f"no port from {_PORTS.start} to {_PORTS.stop - 1} is free on loopback")


def has_ucx() -> bool:
    return importlib.util.find_spec("libucx") is not None


@contextmanager
def child(
    command: Sequence[str], log: Path, variables: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a process that ends when this one does, and that inherits no KVD_* variables."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVD_")}
    prctl = ctypes.CDLL(None).prctl
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**environment, **variables},
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        )
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def wait_for_daemon(process: subprocess.Popen[bytes], run_dir: Path, log: Path) -> Client:
    deadline = time.monotonic() + _START_TIMEOUT
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return Client(run_dir)
        except Unavailable:
            time.sleep(0.02)
    raise StartError(f"a daemon did not start:\n{log.read_text().strip()}")


def serve_command(run_dir: Path, *flags: str) -> list[str]:
    # -P keeps the working directory off the module path. It may be a clone of kvd's source, whose
    # package lacks the C extensions.
    return [sys.executable, "-P", "-m", "kvd", "serve", f"--run-dir={run_dir}", *flags]


@contextmanager
def daemon(run_dir: Path, pool_size: int, *flags: str) -> Iterator[Client]:
    log = run_dir.with_suffix(".log")
    command = serve_command(run_dir, f"--pool-size={pool_size}", "--http=off", *flags)
    with (
        child(command, log) as process,
        wait_for_daemon(process, run_dir, log) as client,
    ):
        yield client


@contextmanager
def two_daemons(pool_size: int, *more_flags: str) -> Iterator[tuple[Client, Client]]:
    """Start two daemons, of which the second has the first as its peer."""
    if not has_ucx():
        raise StartError(
            "moving blocks between daemons needs UCX; install kvd with its `ucx` extra"
        )
    with scratch() as directory:
        (directory / "secret").write_text(secrets.token_urlsafe())
        flags = ("--listen=127.0.0.1:0", f"--secret-file={directory / 'secret'}", *more_flags)
        with daemon(directory / "a", pool_size, *flags) as holder:
            peer_flag = f"--peer={holder.status()['listen']}"
            with daemon(directory / "b", pool_size, *flags, peer_flag) as puller:
                yield holder, puller


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="kvd-") as directory:
        yield Path(directory)
