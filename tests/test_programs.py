"""A machine that lacks an outside program still passes the tests, except in CI."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize(("ci", "status", "outcome"), [("", 0, "SKIPPED"), ("true", 1, "FAILED")])
def test_missing_program_is_named(ci, status, outcome):
    test = f"{TESTS}/deploy/test_systemd.py::test_unit_is_valid"
    command = [sys.executable, "-m", "pytest", "-rsf", "-p", "no:cacheprovider", test]
    result = subprocess.run(
        command, env=os.environ | {"PATH": "", "CI": ci}, capture_output=True, text=True
    )
    assert result.returncode == status
    assert outcome in result.stdout and "systemd-analyze is not installed" in result.stdout


def test_tools_that_cannot_be_installed_are_named_and_left_out(tmp_path):
    for name in ("bash", "cat", "realpath"):
        (tmp_path / name).symlink_to(shutil.which(name))
    command = [TESTS / "install-tools", tmp_path]
    result = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 0
    assert "needs micromamba" in result.stderr and "needs apt-get" in result.stderr
