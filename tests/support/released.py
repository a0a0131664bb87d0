"""The source of kvd's last release, from the repository's history."""

import os
import subprocess
import sys
from pathlib import Path

from . import programs

COMMIT = "c576bc4"


class Released:
    def __init__(self, directory):
        programs.require("git")
        repository = Path(__file__).parents[2]
        command = ["git", "-C", repository, "archive", COMMIT, "kvd", "kvd_client", "tests/support"]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            programs.missing(f"this is not a clone with the commit {COMMIT} in its history")
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        self.directory = directory
        # With these, a process imports the release's packages and test support, not today's.
        self.variables = {"PYTHONPATH": f"{directory}{os.pathsep}{directory / 'tests'}"}

    def run(self, script, *arguments):
        check = f"import kvd_client; assert kvd_client.__file__.startswith('{self.directory}')\n"
        result = subprocess.run(
            [sys.executable, "-P", "-c", check + script, *map(str, arguments)],
            env=os.environ | self.variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-3000:]
