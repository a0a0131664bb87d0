"""Outside programs that tests need. A test without its program is skipped, but in CI it fails."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*names):
    for name in names:
        if not shutil.which(name):
            missing(f"{name} is not installed, or not on PATH")


def with_test_support():
    """The environment for a Python that is to import these modules."""
    return os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


def require_namespaces():
    require("unshare", "nsenter", "mount", "ip", "ss")
    if refusal := _refusal_of_namespaces():
        missing(f"this machine allows no network namespaces: {refusal}")


@functools.cache
def _refusal_of_namespaces():
    script = "ip link add type bridge && ip link add type veth && mount -t sysfs sysfs /sys"
    command = ["unshare", "--map-root-user", "--net", "--mount", "sh", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True)
    return (result.stderr.strip() or "unshare failed") if result.returncode else ""
