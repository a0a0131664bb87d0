"""The serving benchmark's harness, with a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from bench.serving.__main__ import summary
from bench.serving.replay import Replay

from kvd.bench.vllm_server import Completion

RUN = Path(__file__).parents[1] / "bench/run-gpu"


@pytest.mark.timeout(600)
def test_two_nodes_with_kvd_compute_less_and_give_the_same_answers(tmp_path):
    flags = f"--device=trial --nodes=2 --parts=agents --output={tmp_path}"
    variables = os.environ | {"BENCHMARK": "bench.serving"}
    command = [RUN, sys.executable, sys.executable, *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "LMCache is left out" in result.stderr
    plain, kvd = json.loads((tmp_path / "results.json").read_text())["replays"]
    assert kvd["same_answers"] == kvd["requests"] == 12
    assert kvd["computed_share"] < plain["computed_share"]


def test_one_differing_token_fails_a_replay_on_the_cpu():
    def replay_ending_in(token):
        turns = [Completion([1, 2], "", 9, 0, 0.1)] * 9 + [Completion([1, token], "", 9, 0, 0.1)]
        return Replay([turns], 1.0)

    assert summary(replay_ending_in(2), replay_ending_in(2), on_gpu=False)["is_right"]
    assert not summary(replay_ending_in(3), replay_ending_in(2), on_gpu=False)["is_right"]
