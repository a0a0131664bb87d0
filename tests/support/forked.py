"""Real daemons that start in a fraction of the time, forked from a process that has imported kvd.

Importing is most of a start, and the tests of the connector start thousands. Each daemon has a
parent of its own, which reports its pid and its exit code through a pipe.
"""

import ctypes
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

_PR_SET_PDEATHSIG = 1
_STOP_TIMEOUT = 30


class Process:
    """As much of `subprocess.Popen` as tests use."""

    def __init__(self, reports):
        self._reports = reports
        self.pid = int(reports.readline())
        self.returncode = None

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._reports, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("kvd serve", timeout)
            self.returncode = int(self._reports.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def daemon(arguments, log, variables, program=__file__):
    """`arguments` are those after `kvd`, or those of another `program` that calls `serve`."""
    reader, writer = os.pipe()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVD_")}
    environment |= variables
    request = json.dumps([arguments, str(log), environment]).encode()
    socket.send_fds(_server(program, environment.get("PYTHONPATH", ""))[0], [request], [writer])
    os.close(writer)
    with open(reader, "rb", buffering=0) as reports:
        process = Process(reports)
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_TIMEOUT)
            process.kill()
            process.wait()


@functools.cache
def _server(program, python_path):
    """There is one for each program and module path. It ends with this process."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    variables = {
        "OPENBLAS_NUM_THREADS": "1",
        "SSL_CERT_FILE": os.devnull,
        "PYTHONPATH": python_path,
    }
    with theirs:
        command = [sys.executable, "-P", program]
        return ours, subprocess.Popen(command, stdin=theirs, env=os.environ | variables)


def serve():
    """It returns only in a new daemon."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, fds, _, _ = socket.recv_fds(requests, 1 << 20, 1)
            if not request:
                sys.exit()
            if _is_child(os.fork()):
                break
            os.close(fds[0])
    arguments, log, environment = json.loads(request)
    output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for source, target in [(os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)]:
        os.dup2(source, target)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pid = os.fork()
    if not _is_child(pid):
        os.write(fds[0], b"%d\n" % pid)
        os.write(fds[0], b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(fds[0])
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["kvd", *arguments]


def _is_child(pid):
    if not pid:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    return not pid


if __name__ == "__main__":
    import gc

    import kvd.daemon.serve  # noqa: F401
    from kvd.cli.main import main

    gc.freeze()  # or each daemon would copy the whole heap, and walk it as it exits
    serve()
    main()
