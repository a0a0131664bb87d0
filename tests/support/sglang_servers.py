"""Real SGLang servers that start in seconds, and what tests do to them from outside."""

import json
import mmap
import random
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kvd.bench import launch, sglang_server

from . import forked

PROGRAM = Path(__file__).with_name("forking_sglang.py")


def fresh(tokens):
    return [random.randrange(5, 1000) for _ in range(tokens)]


class Answer(NamedTuple):
    tokens: list[int]
    cached_tokens: int


class Server(sglang_server.Server):
    def complete(self, prompt, max_tokens=12, **extra):
        completion = super().complete(prompt, max_tokens, **extra)
        return Answer(completion.tokens, completion.cached_tokens)

    def flush(self):
        """Waits for its copies, and empties its prefix cache.

        The old bytes would stay in its pool, where a load that copies nothing could find them.
        """
        self.post("/flush_cache?timeout=60")
        for path in self._memfds():
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                memory.write(bytes(len(memory)))

    def ask(self, prompt, **keywords):
        """With nothing in its own prefix cache, before or afterwards."""
        self.flush()
        completion = self.complete(prompt, **keywords)
        self.flush()
        return completion

    def call(self, path, **body):
        return json.loads(self.post(path, **body))

    def set_linker(self, *, attached):
        self.send("PUT" if attached else "DELETE", "/unified-cache/external-linker", {})

    def _memfds(self):
        by_inode = {}
        for process in psutil.Process(self.process.pid).children(recursive=True):
            for path in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if "memfd:kvd" in str(path.readlink()):
                        by_inode[path.stat().st_ino] = path
        return by_inode.values()


@contextmanager
def starting(model, config, *flags, variables={}):  # noqa: B006
    with ExitStack() as stack:
        log = stack.enter_context(launch.scratch()) / "sglang.log"
        log.touch()
        stack.callback(lambda: print(log.read_text(errors="replace")))
        port = launch.free_port()
        arguments = [*sglang_server.arguments(config, port, str(model)), *flags]
        if not (Path(model) / "tokenizer.json").exists():
            arguments.append("--skip-tokenizer-init")
        variables = variables | {"PYTHONPATH": str(PROGRAM.parents[1]), "HF_HUB_OFFLINE": "1"}
        process = stack.enter_context(forked.daemon(arguments, log, variables, str(PROGRAM)))
        stack.callback(_kill_family, process)
        yield Server(process, port, log)


@contextmanager
def serving(model, daemon, *flags, variables={}, **options):  # noqa: B006
    """With no `daemon`, it is SGLang alone. Its log must show no traceback."""
    config = daemon and sglang_server.linker(getattr(daemon, "run_dir", daemon), **options)
    with starting(model, config, *flags, variables=variables) as server:
        server.wait()
        yield server
        assert "Traceback" not in server.log.read_text()


def _kill_family(process):
    """SGLang's own shutdown takes seconds."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for member in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
