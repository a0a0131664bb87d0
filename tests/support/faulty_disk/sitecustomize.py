"""With this directory on PYTHONPATH, the file $DISK_FAULT names an error for reads or writes.

An example is "write ENOSPC". "hang" in place of an error blocks each call until the file changes,
and "hang-first" only the calls at the start of a file.
"""

import errno
import os
import time
from pathlib import Path


def _fault():
    try:
        return Path(os.environ["DISK_FAULT"]).read_text().partition(" ")[::2]
    except FileNotFoundError:
        return "", ""


def _wrap(name, kind):
    real = getattr(os, name)

    def call(fd, buffers, offset):
        while True:
            faulty_kind, error = _fault()
            if faulty_kind != kind or (error == "hang-first" and offset):
                return real(fd, buffers, offset)
            if not error.startswith("hang"):
                code = getattr(errno, error)
                raise OSError(code, os.strerror(code))
            time.sleep(0.005)

    setattr(os, name, call)


_wrap("preadv", "read")
_wrap("pwritev", "write")
