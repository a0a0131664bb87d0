"""Daemons that fork from a process which has imported kvd. In the guest, importing takes 30 s."""

import multiprocessing
import os
import sys
from contextlib import contextmanager

from support.daemons import Daemon, Daemons

from kvd.cli.main import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "kvd.cli.doctor", "kvd.daemon.serve", "libucx"])


class Forked:
    """As much of a `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, log, variables, before):
        self._process = _context.Process(target=_run, args=(arguments, log, variables, before))
        self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill
        self.terminate = self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=120):
        self._process.join(timeout)
        assert self.returncode is not None, "the process has not ended"
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


class ForkedDaemon(Daemon):
    @contextmanager
    def _launch(self, command, variables):
        process = Forked(command[command.index("serve") :], self.log, variables, before=None)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


class ForkedDaemons(Daemons):
    kind = ForkedDaemon

    def command(self, *arguments, variables={}, before=None):  # noqa: B006
        """Run `kvd` to its end, after the function `before`. Return its status and its output."""
        log = self.directory / "command.log"
        log.write_text("")
        status = Forked(list(map(str, arguments)), log, variables, before).wait()
        return status, log.read_text()


def _run(arguments, log, variables, before):
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ.update(variables)
    if before:
        before()
    sys.argv = ["kvd", *arguments]
    main()
