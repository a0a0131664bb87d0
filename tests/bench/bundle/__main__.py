"""Packs kvd, its GPU tests and its GPU benchmarks for an x86-64 machine with no network."""

import argparse
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from . import wheels
from .parts import PARTS, PROJECT, Packing

HERE = Path(__file__).parent
VLLM_CUDA = 13  # of the wheels on the index


def parse_arguments():
    parser = argparse.ArgumentParser(prog="bench.bundle", description=__doc__)
    releases = [line.split()[0] for line in wheels.read_list(PROJECT / "tests/vllm-releases")]
    add = parser.add_argument
    add("--python", default="3.12", help="the target's version of Python")
    add("--cuda", type=int, choices=[12, 13], default=13, help="of the target's torch")
    add("--arch", type=int, default=90, help="compute capability: 80 is an A100, 90 an H100")
    add("--vllm", choices=releases, default=releases[-1], help="LMCache needs one before 0.35")
    add("--installed", type=Path, default=HERE / "installed.txt", help="the target's `pip freeze`")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the archives to write")
    add("--output", type=Path, default=Path("dist/gpu-bundle"))
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", arguments.python) or int(arguments.python[2:]) < 11:
        parser.error("--python takes a version from 3.11 on, such as 3.12")
    if arguments.arch < 80:
        parser.error("--arch takes a compute capability from 80 on, without its dot")
    if not arguments.installed.is_file():
        parser.error(f"there is no file {arguments.installed}")
    if arguments.cuda != VLLM_CUDA and not set(arguments.parts) <= {"core", "ucx"}:
        parser.error(f"vLLM's wheels need CUDA {VLLM_CUDA}; pack only `--parts core ucx`")
    if platform.machine() != "x86_64":
        parser.error("kvd's extensions are compiled here, so this machine must be x86-64 too")
    if not shutil.which("strip"):
        parser.error("`strip` is missing; install binutils")
    return arguments


def open_manifest(output, target):
    """Archives from an earlier run stay, unless they are for another machine."""
    path = output / "manifest.json"
    if path.exists():
        manifest = json.loads(path.read_text())
        if manifest["target"] == target._asdict():
            return manifest
    for name in PARTS:
        (output / f"{name}.tar.xz").unlink(missing_ok=True)
    return {"target": target._asdict(), "packages": {}}


def pack(name, target, installed, archive):
    """Return the versions of the packages in it."""
    with tempfile.TemporaryDirectory(prefix="kvd-bundle-") as directory:
        root = Path(directory, "root")
        scratch = Path(directory, "scratch")
        (root / "site").mkdir(parents=True)
        scratch.mkdir()
        found = PARTS[name].fill(Packing(target, installed, root, scratch))
        shutil.rmtree(root / "site/bin", ignore_errors=True)  # they name this machine's Python
        draft = scratch / archive.name
        with tarfile.open(draft, "w:xz", preset=9) as tar:
            tar.add(root, ".")
        shutil.move(draft, archive)
        return {package: wheels.version_of(wheel) for package, wheel in sorted(found.items())}


def main():
    arguments = parse_arguments()
    target = wheels.Target(arguments.python, arguments.cuda, arguments.arch, arguments.vllm)
    output = arguments.output
    output.mkdir(parents=True, exist_ok=True)
    manifest = open_manifest(output, target)
    packages = manifest["packages"]
    needed = {need for name in arguments.parts for need in PARTS[name].needs}
    wanted = set(arguments.parts) | (needed - set(packages))

    shutil.copy(HERE / "run", output)
    for name, part in PARTS.items():
        if name not in wanted:
            continue
        print(f"Packing {name}", flush=True)
        installed = wheels.read_installed(arguments.installed)
        for need in part.needs:
            installed |= packages[need]
        packages[name] = pack(name, target, installed, output / f"{name}.tar.xz")
        (output / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")

    sizes = {path.name: path.stat().st_size / 2**20 for path in sorted(output.glob("*.tar.xz"))}
    for name, mib in [*sizes.items(), ("in all", sum(sizes.values()))]:
        print(f"{mib:6.1f} MiB  {name}")
    print(f"Copy {output} to the machine with the GPU, and start its `run`.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
