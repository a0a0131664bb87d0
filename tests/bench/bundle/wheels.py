"""Fetches the wheels that another machine lacks, and unpacks them."""

import email
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
GLIBC_MINOR_VERSIONS = range(5, 32)  # up to Ubuntu 20.04's
PLATFORMS = [
    *(f"manylinux_2_{minor}_x86_64" for minor in GLIBC_MINOR_VERSIONS),
    "manylinux2014_x86_64",
    "linux_x86_64",
]


class Target(NamedTuple):
    python: str  # such as "3.12"
    cuda: int
    arch: int  # such as 90, for compute capability 9.0
    vllm: str


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--quiet", "--quiet", *map(str, arguments)]
    if subprocess.run(command).returncode:
        sys.exit(f"`pip {arguments[0]}` failed; its reason is above.")


def _for_target(target):
    flags = ["--no-deps", "--only-binary=:all:", f"--python-version={target.python}"]
    return flags + [f"--platform={platform}" for platform in PLATFORMS]


def read_list(path):
    lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return [line for line in lines if line and not line.startswith("-")]


def read_installed(path):
    """Each package's version, or None where any is taken to do."""
    installed = {}
    for line in read_list(path):
        name, _, version = line.partition(" @ ")[0].partition("==")
        installed[canonicalize_name(name)] = version or None
    return installed


def version_of(wheel):
    return str(parse_wheel_filename(wheel.name)[1])


def requirements_of(wheel, target, extras=()):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = filter(METADATA.fullmatch, archive.namelist())
        metadata = email.message_from_bytes(archive.read(name))
    machine = {
        "python_version": target.python,
        "python_full_version": f"{target.python}.0",
        "platform_machine": "x86_64",
    }
    for requirement in map(Requirement, metadata.get_all("Requires-Dist", [])):
        marker = requirement.marker
        if not marker or any(marker.evaluate(machine | {"extra": name}) for name in ("", *extras)):
            yield requirement


def download(requirements, target, directory):
    """Return each package's wheel, without its dependencies."""
    directory.mkdir(parents=True)
    pip("download", *_for_target(target), "--dest", directory, *requirements)
    return {parse_wheel_filename(wheel.name)[0]: wheel for wheel in directory.glob("*.whl")}


def download_missing(requirements, installed, target, directory):
    """Return the wheels of `requirements` and their dependencies, less what is `installed`.

    pip's own resolver cannot be told that a package is there already, on another machine.
    """
    wheels = {}
    specifiers = defaultdict(SpecifierSet)
    extras = defaultdict(set)
    pending = [Requirement(str(requirement)) for requirement in requirements]
    depth = 0
    while pending:
        changed = set()
        for requirement in pending:
            name = canonicalize_name(requirement.name)
            specifiers[name] &= requirement.specifier
            if _is_installed(name, specifiers[name], installed):
                continue
            has_new_extras = not requirement.extras <= extras[name]
            extras[name] |= requirement.extras
            fits = name in wheels and specifiers[name].contains(version_of(wheels[name]), True)
            if has_new_extras or not fits:
                changed.add(name)
        if not changed:
            break
        depth += 1
        wanted = [f"{name}{specifiers[name]}" for name in sorted(changed)]
        wheels |= download(wanted, target, directory / f"depth{depth}")
        pending = [
            requirement
            for name in sorted(changed)
            for requirement in requirements_of(wheels[name], target, extras[name])
        ]
    return wheels


def _is_installed(name, specifier, installed):
    if name not in installed:
        return False
    return installed[name] is None or specifier.contains(installed[name], True)


def unpack(wheels, target, site):
    if not wheels:
        return
    flags = ["--no-index", "--no-compile", "--target", site]
    flags.append("--ignore-requires-python")  # which pip would check against this Python
    pip("install", *_for_target(target), *flags, *wheels)
