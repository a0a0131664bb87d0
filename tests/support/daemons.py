"""Real daemon processes, and faults that reach them from outside."""

import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import psutil
from msgspec import msgpack

from kvd.bench import launch
from kvd.bench.launch import free_port
from kvd.cache.ids import salt_id
from kvd.cluster import messages
from kvd_client import Client, Want, wire

from . import forked

SECRET = "a secret that is long enough for a test"


def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def kvd(*arguments, **keywords):
    command = [sys.executable, "-P", "-m", "kvd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=110, **keywords)


def refusal(*arguments, **keywords):
    result = kvd(*arguments, **keywords)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def get(address, path, method="GET"):
    request = urllib.request.Request(f"http://{address}{path}", method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


class Daemon:
    def __init__(self, stack, run_dir, log, flags, variables, prefix):
        self._prefix = prefix
        self.run_dir = run_dir
        self.log = log
        self.may_log_tracebacks = False
        self._stack, self._flags, self._variables = stack, flags, variables
        self.exit_codes = {0, -signal.SIGKILL}
        self.start()

    def start(self):
        command = [*self._prefix, *launch.serve_command(self.run_dir, *self._flags)]
        # aiohttp reads the machine's certificates on import, which is a tenth of a start.
        variables = {"SSL_CERT_FILE": os.devnull, **self._variables}
        self.process = self._stack.enter_context(self._launch(command, variables))
        self._stack.callback(self.process.send_signal, signal.SIGCONT)
        launch.wait_for_daemon(self.process, self.run_dir, self.log).close()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def reload(self):
        def outcomes():
            return self.log.read_text().count("reloaded")

        before = outcomes()
        self.process.send_signal(signal.SIGHUP)
        until(lambda: outcomes() > before)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        until(lambda: self.process.poll() is not None or self._is_stopped())

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def status(self):
        with Client(self.run_dir) as client:
            return client.status()

    def purge(self, **selection):
        with Client(self.run_dir) as client:
            client.purge(**selection).result()

    def counter(self, name):
        return self.status()["counters"][name]

    def peer_states(self):
        return [peer["state"] for peer in self.status()["peers"]]

    def get(self, path, method="GET"):
        return get(self.status()["http"], path, method)

    def wait_until_written(self):
        def is_written():
            status = self.status()
            tiers = filter(None, [status["disk"], status.get("shared")])
            return not status["pool"]["unsealed"] and not any(tier["queued"] for tier in tiers)

        until(is_written)

    @contextmanager
    def lending(self, caller, namespace, hashes):
        """As to a peer that has asked for the blocks, and is slow to pull them."""
        caller.connect(f"tcp://127.0.0.1:{self.port}")
        caller.send(msgpack.encode((1, messages.Find(1, [Want(namespace, hashes)]))))
        caller.recv()
        yield
        caller.send(msgpack.encode((2, wire.Release(1))))
        caller.recv()

    @contextmanager
    def purging(self, caller, salt):
        """As for a peer whose purge of the cluster waits for other nodes."""
        caller.connect(f"tcp://127.0.0.1:{self.port}")
        caller.send(msgpack.encode((1, messages.Purge(1, None, None, salt_id(salt.encode())))))
        caller.recv()
        yield
        caller.send(msgpack.encode((2, messages.EndPurge(1))))
        caller.recv()

    def is_quiet(self):
        status = self.status()
        return not (
            status["pool"]["pinned_bytes"]
            or any(status[each] for each in ("hits", "jobs", "transfers", "tickets"))
        )

    def is_idle(self):
        """Nothing is left of any client: no session, pin, job, mapping or descriptor."""
        process = psutil.Process(self.process.pid)
        mapped = [each.path for each in process.memory_maps() if "memfd:kvd" in each.path]
        return (
            self.is_quiet() and self.status()["clients"] == 1 and not mapped and not self._memfds()
        )

    def overwrite_pool(self, offset, data):
        """As a failing memory module would. What would lie beyond the pool is left out."""
        with open(f"/proc/{self.process.pid}/smaps") as file:
            mappings = re.findall(
                r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", file.read(), re.M | re.S
            )
        ((start, end),) = [
            (int(start, 16), int(end, 16))
            for start, end, flags in mappings
            if {"dc", "dd", "wr"} <= set(flags.split())
        ]
        with open(f"/proc/{self.process.pid}/mem", "r+b", buffering=0) as memory:
            memory.seek(start + offset)
            memory.write(data[: end - start - offset])

    def _is_stopped(self):
        return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED

    def _launch(self, command, variables):
        return launch.child(command, self.log, variables)

    def _memfds(self):
        listing = subprocess.run(
            ["ls", "-l", f"/proc/{self.process.pid}/fd"], capture_output=True, text=True
        )
        return "memfd:kvd" in listing.stdout


class ForkedDaemon(Daemon):
    """It starts in a fraction of the time, unless it needs an interpreter of its own."""

    def _launch(self, command, variables):
        # The simulated GPU and other code are chosen when Python starts. A faulty disk can wait.
        has_other_code = "PYTHONPATH" in variables and "DISK_FAULT" not in variables
        if self._prefix or has_other_code or "SIMULATED_GPU" in os.environ | variables:
            return super()._launch(command, variables)
        return forked.daemon(command[command.index("serve") :], self.log, variables)


class Daemons(ExitStack):
    kind = Daemon

    def __init__(self, show_logs=True):
        super().__init__()
        self._show_logs = show_logs
        self.directory = self.enter_context(launch.scratch())
        self._all = []
        self.callback(self._check_logs)

    def start(self, *flags, pool="16MiB", variables={}, prefix=(), run_dir=None):  # noqa: B006
        flags = (f"--pool-size={pool}", "--http=127.0.0.1:0", *flags)
        name = self.directory / f"d{len(self._all)}"
        log = name.with_suffix(".log")
        self._all.append(self.kind(self, run_dir or name, log, flags, variables, prefix))
        return self._all[-1]

    def member(self, *peers, flags=(), port=None, secret=SECRET, **keywords):
        """A daemon that listens, and pulls from `peers`: daemons or ports."""
        path = self.directory / f"secret{len(self._all)}"
        path.write_text(secret)
        port = port or free_port()
        named = [f"--peer=127.0.0.1:{getattr(peer, 'port', peer)}" for peer in peers]
        # A generous deadline, so that a busy machine does not turn hits into misses.
        common = (
            f"--listen=127.0.0.1:{port}",
            f"--secret-file={path}",
            "--peer-lookup-timeout=10s",
        )
        daemon = self.start(*common, *named, *flags, **keywords)
        daemon.port, daemon.secret = port, path
        until(lambda: "connecting" not in daemon.peer_states())
        return daemon

    def pair(self, flags=((), ()), pools=("16MiB", "16MiB")):
        """Two daemons that are each other's peers."""
        port = free_port()
        a = self.member(port, flags=flags[0], pool=pools[0])
        b = self.member(a, port=port, flags=flags[1], pool=pools[1])
        until(lambda: a.peer_states() == ["up"])
        return a, b

    def wait_until_quiet(self):
        for daemon in self.running():
            until(daemon.is_quiet)

    def wait_until_idle(self):
        for daemon in self.running():
            until(daemon.is_idle)

    def running(self):
        for daemon in self._all:
            if daemon.process.poll() is None:
                daemon.thaw()
                yield daemon

    def _check_logs(self):
        for daemon in self._all:
            log = daemon.log.read_text()
            print(f"--- {daemon.log.name}\n{log}" * self._show_logs, end="")
            if not daemon.may_log_tracebacks:
                assert "Traceback" not in log, log[log.index("Traceback") :][:3000]
            assert daemon.process.returncode in daemon.exit_codes, (
                f"exit {daemon.process.returncode}: {log[-5000:]}"
            )
