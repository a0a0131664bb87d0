"""Faults of a disk, from outside the daemon."""

import os
from pathlib import Path


class FaultyDisk:
    def __init__(self, directory, size="64MiB"):
        self.directory, self._fault = directory, directory.with_suffix(".fault")
        self.flags = [f"--disk-dir={directory}", f"--disk-size={size}"]
        search = [
            str(Path(__file__).with_name("faulty_disk")),
            *filter(None, [os.environ.get("PYTHONPATH")]),
        ]
        self.variables = {"PYTHONPATH": os.pathsep.join(search), "DISK_FAULT": str(self._fault)}

    def fail(self, fault):
        (draft := self._fault.with_suffix(".draft")).write_text(fault)
        draft.replace(self._fault)

    def mend(self):
        self._fault.unlink(missing_ok=True)

    def files(self, kind="*"):
        return sorted(self.directory.glob(f"*.{kind}"))


def flip_a_bit(path, offset):
    with path.open("r+b", buffering=0) as file:
        if byte := os.pread(file.fileno(), 1, offset):
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
