"""The README's quick start, from its `vllm serve` on, with the flags that a CPU needs added."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import programs
from support.daemons import free_port

from kvd.bench import launch, vllm_server

README = (Path(__file__).parents[2] / "README.md").read_text()
ON_A_CPU = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=2048",
    "--kv-cache-memory-bytes=268435456",
]


@pytest.mark.timeout(600)
def test_second_request_shows_the_hit(daemons, tmp_path):
    programs.require("curl")
    script, shown = re.search(
        r"## Quick start.*?```sh\n(.*?)```\s*```\n(.*?)```", README, re.S
    ).groups()
    port = str(free_port())
    script = script.replace("8000", port).replace("\\\n", "")
    arguments = shlex.split(re.search(r"^vllm (serve .*) &$", script, re.M)[1])
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", *arguments, *ON_A_CPU]
    variables = {"KVD_RUN_DIR": str(daemons.start(pool="256MiB").run_dir)}
    with launch.child(command, tmp_path / "log", variables) as process:
        vllm_server.Server(process, f"http://127.0.0.1:{port}", tmp_path / "log").wait()
        requests = script[script.index("until curl") :].replace("$!", str(process.pid))
        printed = subprocess.check_output(
            ["sh", "-ec", requests], text=True, env=os.environ | {"no_proxy": "*"}
        )
    assert printed == shown
