"""What a process has on the simulated GPUs, and the rules on using it."""

import ctypes
import itertools
import json
import mmap
import os
import queue
import re
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

_STICKY = {"ILLEGAL_ADDRESS", "LAUNCH_FAILED", "ECC_UNCORRECTABLE"}


class Refused(Exception):
    """An error that correct code can meet."""


class Violation(Refused):
    """An error that only wrong code can meet."""


def require(condition, status, rule):
    if not condition:
        raise Violation(status, rule)


@dataclass(eq=False)
class Context:
    device: int
    retains: int = 0
    alive: bool = True
    sticky: str = ""
    streams: list = field(default_factory=list)


@dataclass(eq=False)
class Region:
    kind: str  # "device", "imported" or "pinned"
    start: int
    size: int
    context: Context
    backing: object = None
    name: str = ""
    portable: bool = False
    is_vmm: bool = False


@dataclass(eq=False)
class Event:
    context: Context
    counts: np.ndarray  # times recorded, and times fired
    name: str = ""


class Stream:
    def __init__(self, driver, context):
        self.context = context
        self.work = queue.Queue()
        context.streams.append(self)
        threading.Thread(target=self._run, args=(driver,), daemon=True).start()

    def _run(self, driver):
        while True:
            operation = self.work.get()
            time.sleep(0.0001)
            try:
                if self.context.alive and not self.context.sticky:
                    operation()
            except Violation as error:
                driver.report(error)
                self.context.sticky = "ILLEGAL_ADDRESS"
            self.work.task_done()


class Machine:
    def __init__(self):
        self.directory = Path(os.environ["SIMULATED_GPU"])
        self.devices = [
            int(each) for each in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",") if each
        ]
        self.initialized = False
        self.lock = threading.RLock()
        self.calls = Counter()
        self.primary, self.objects, self.regions, self.legacy = {}, {}, [], {}
        self._numbers = itertools.count(1000)
        self._thread = threading.local()

    def invoke(self, name, *arguments):
        try:
            self.calls[name] += 1
            require(self.initialized or name == "cuInit", "NOT_INITIALIZED", "cuInit comes first")
            with suppress(FileNotFoundError):
                status = (fault := self.directory / f"fail-{name}").read_text()
                fault.unlink()
                if status in _STICKY:
                    self.context.sticky = status
                raise Refused(status)
            return "SUCCESS", getattr(self, name)(*arguments)
        except Refused as error:
            if isinstance(error, Violation):
                self.report(error, name)
            return error.args[0], None
        finally:
            if re.match(
                "cuDevicePrimaryCtx|cuIpc|cuMemHost|cuMemSetAccess|cuMemUnmap|cuMemcpy|cuLaunch",
                name,
            ):
                self._publish()

    def report(self, error, name="a stream"):
        with (self.directory / "violations").open("a") as file:
            print(name, *error.args, file=file)

    def _publish(self):
        with self.lock:
            state = {
                "contexts": sorted(self.primary),
                "pinned": sum(each.size for each in self.regions if each.kind == "pinned"),
                "imported": sum(each.kind == "imported" for each in self.regions),
                "calls": dict(self.calls),
            }
            (draft := self.directory / f"draft-{os.getpid()}").write_text(json.dumps(state))
            draft.replace(self.directory / f"state-{os.getpid()}")

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    @property
    def context(self):
        require(
            self.stack and self.stack[-1].alive,
            "INVALID_CONTEXT",
            "this thread has no live context",
        )
        if self.stack[-1].sticky:
            raise Refused(self.stack[-1].sticky)
        return self.stack[-1]

    def _keep(self, value):
        self.objects[number := next(self._numbers)] = value
        return number

    def _own(self, handle, kind):
        value = self.objects.get(int(handle))
        require(isinstance(value, kind), "INVALID_HANDLE", f"not a live {kind.__name__}")
        require(
            value.context is self.context, "INVALID_HANDLE", f"a {kind.__name__} of another context"
        )
        return value

    def _stream(self, handle):
        if int(handle) > 2:
            return self._own(handle, Stream)
        with self.lock:
            if self.context not in self.legacy:
                self.legacy[self.context] = Stream(self, self.context)
            return self.legacy[self.context]

    def _region(self, address, size, context):
        for each in list(self.regions):
            if each.start <= address < each.start + each.size:
                beyond = address + size - (each.start + each.size)
                if beyond > 0:  # only adjacent VMM allocations count as one memory
                    continues = (
                        each.is_vmm and self._region(each.start + each.size, beyond, context).is_vmm
                    )
                    require(continues, "INVALID_VALUE", "a copy leaves its registration")
                require(
                    each.context is context or each.portable,
                    "INVALID_VALUE",
                    "memory of another context",
                )
                return each
        raise Violation("INVALID_VALUE", "memory that is unpinned, closed or unknown")

    def _add(self, kind, backing, **more):
        address = ctypes.addressof(ctypes.c_char.from_buffer(backing))
        self.regions.append(Region(kind, address, len(backing), self.context, backing, **more))
        return address

    def _remove(self, address, kind):
        found = [each for each in self.regions if (each.start, each.kind) == (int(address), kind)]
        if not found and kind == "pinned":
            raise Refused("HOST_MEMORY_NOT_REGISTERED")
        require(
            found and found[0].context is self.context,
            "INVALID_VALUE",
            f"not {kind} in this context",
        )
        self.regions.remove(found[0])

    def _file(self, name, size=None):
        with (self.directory / name).open("w+b" if size else "r+b") as file:
            if size:
                file.truncate(size)
            return mmap.mmap(file.fileno(), 0)

    def _new_name(self, kind):
        return f"{kind}-{os.getpid()}-{next(self._numbers)}"

    def _export(self, kind, name):
        ctypes.memmove((handle := kind()).getPtr(), name.encode().ljust(64, b"\0"), 64)
        return handle

    def _import(self, handle, kind):
        name = ctypes.string_at(handle.getPtr(), 64).rstrip(b"\0").decode("latin-1")
        if not re.fullmatch(rf"{kind}-\d+-\d+", name) or not (self.directory / name).exists():
            raise Refused("INVALID_HANDLE")
        require(
            int(name.split("-")[1]) != os.getpid(),
            "INVALID_CONTEXT",
            "a handle of this very process",
        )
        return name, self._file(name)

    def _enqueue(self, stream, rectangles, copy):
        """Memory must be valid when the copy is queued, and still be when it has run."""
        stream = self._stream(stream)

        def check():
            for source, destination, width, rows, source_pitch, destination_pitch in rectangles:
                ends = [(source, source_pitch), (destination, destination_pitch)]
                kinds = [
                    self._region(start, (rows - 1) * pitch + width, stream.context).kind
                    for start, pitch in ends
                ]
                require(kinds.count("pinned") == 1, "INVALID_VALUE", "not between host and device")

        def run():
            check()
            copy()
            check()

        check()
        stream.work.put(run)

    def _copy(self, stream, rectangles):
        def copy():
            for source, destination, width, rows, source_pitch, destination_pitch in reversed(
                rectangles
            ):
                for row in range(rows):
                    ctypes.memmove(
                        destination + row * destination_pitch, source + row * source_pitch, width
                    )

        self._enqueue(stream, rectangles, copy)
