"""Runs a command in a QEMU guest whose kernel has Soft-RoCE, with this machine's files read-only.

Usage: python -m rdma.guest DIRECTORY COMMAND...

DIRECTORY is what `tests/install-guest` has filled. The guest has no network card, and `init`
describes the RDMA devices that it gets. Its CPU is emulated, so it shows behaviour and not speed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MODULES = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "veth",
    "sch_netem",
    "crc32_generic",
    "ib_uverbs",
    "rdma_rxe",
]
LONGEST_SECONDS = 1500


def copy_modules(debian, busybox, root):
    """Return their paths in the guest, each after those that it needs."""
    (modules,) = debian.glob("**/lib/modules/*")
    base = modules.parents[2]
    table = subprocess.check_output([busybox, "depmod", "-n", "-b", base, modules.name], text=True)
    needs = {}
    for line in table.splitlines():
        path, colon, others = line.partition(":")
        if colon and path.startswith("kernel/"):
            needs[path] = others.split()
    ordered = {}

    def add(path):
        for other in needs[path]:
            add(other)
        ordered.setdefault(f"/{Path(path).name}", modules / path)

    for name in MODULES:
        for path in needs:  # A module that is built into the kernel has no file.
            if Path(path).name.partition(".")[0] == name:
                add(path)
    for source in ordered.values():
        shutil.copy(source, root)
    return list(ordered)


def build_initramfs(guest, command, root):
    (busybox,) = guest.glob("debian/**/bin/busybox")
    shutil.copy(busybox, root)
    shutil.copy(Path(__file__).with_name("init"), root)
    (root / "modules").write_text("\n".join(copy_modules(guest / "debian", busybox, root)))
    variables = {
        "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin",
        "LANG": "C.UTF-8",
        "TMPDIR": "/dev/shm",
        "PYTHONPATH": Path(__file__).parents[1],
        "OPENBLAS_NUM_THREADS": 1,
        # What docs/cluster.md tells an operator to set
        "LD_LIBRARY_PATH": guest / "ucx/lib",
        "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true",
    }
    settings = [f"{name}={value}" for name, value in variables.items()]
    (root / "command").write_text(shlex.join(["env", "-C", os.getcwd(), *settings, *command]))
    names = "\n".join(path.name for path in root.iterdir()).encode()
    pack = [busybox, "cpio", "-o", "-H", "newc"]
    return subprocess.run(pack, input=names, cwd=root, capture_output=True, check=True).stdout


def qemu_command(debian, initramfs):
    (kernel,) = debian.glob("boot/vmlinuz-*")
    options = {
        "-accel": "tcg",
        "-cpu": "max",
        "-smp": "2",
        "-m": "2G",
        "-display": "none",
        "-serial": "stdio",
        "-bios": debian / "usr/share/seabios/bios-256k.bin",
        "-L": debian / "usr/share/qemu",
        "-kernel": kernel,
        "-initrd": initramfs,
        "-append": "console=ttyS0 loglevel=1 panic=-1 mitigations=off",
        "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    }
    qemu = [debian / "usr/bin/qemu-system-x86_64", "-nodefaults", "-no-reboot"]
    return qemu + [word for option in options.items() for word in option]


def run(guest, command):
    debian = guest / "debian"
    libraries = [debian / "usr/lib/x86_64-linux-gnu", debian / "lib/x86_64-linux-gnu"]
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "QEMU_MODULE_DIR": str(libraries[0] / "qemu"),
    }
    status = "the guest ended before its command did"
    with tempfile.TemporaryDirectory() as root, tempfile.NamedTemporaryFile() as initramfs:
        initramfs.write(build_initramfs(guest, command, Path(root)))
        initramfs.flush()
        with subprocess.Popen(
            ["timeout", str(LONGEST_SECONDS), *qemu_command(debian, initramfs.name)],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as qemu:
            for line in qemu.stdout:
                ending = re.fullmatch(r"the command's status is (\d+)\n", line)
                if ending:
                    status = int(ending[1])
                else:
                    print(line, end="", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(run(Path(sys.argv[1]).resolve(), sys.argv[2:]))
