"""The GPU benchmark's harness, on the CPU with its tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bench.gpu import table
from bench.gpu.results import Kind, Measurement, Outcome, Results, Status
from bench.gpu.workload import TINY

RUN = Path(__file__).parents[1] / "bench/run-gpu"


def benchmark(output, flags, **variables):
    command = [RUN, sys.executable, sys.executable, f"--output={output}", *flags.split()]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_kvd_is_measured_beside_no_connector_although_another_contender_fails(tmp_path):
    trial = "--device cpu --rounds 2 --contenders"
    first = benchmark(tmp_path, f"{trial} offload")
    assert "offload (ttft, decode, throughput) not run: it needs a GPU" in first.stdout

    connector = tmp_path / "lmcache/integration/vllm/lmcache_mp_connector.py"
    connector.parent.mkdir(parents=True)
    connector.touch()  # an LMCache that can be imported, but has no server
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    second = benchmark(tmp_path, f"{trial} lmcache kvd none --append", PYTHONPATH=path)
    print(second.stdout, second.stderr)
    assert second.returncode == 1
    assert "failed: BenchmarkError: LMCache did not start" in second.stdout

    # A part is done only if its hits came from the connector, and gave a local hit's output.
    results = json.loads((tmp_path / "results.json").read_text())
    statuses = {
        contender: {outcome["status"] for outcome in outcomes.values()}
        for contender, outcomes in results["outcomes"].items()
    }
    assert statuses == {
        "lmcache": {"failed"},
        "offload": {"not run"},
        "kvd": {"done"},
        "none": {"done"},
    }
    targets = {(row["work"], row.get("beside")): row.get("target") for row in results["rows"]}
    for length in TINY.prefix_lengths:
        assert (f"TTFT on a hit of {length} tokens", "a local hit") in targets
    assert ("A decode step during loads of 512 tokens", "no copies") in targets
    assert targets["No hits: prefill, prompts of 512 tokens", "no connector"] == 0.99
    assert all(work in second.stdout for work, _ in targets)


def test_with_no_gpu_it_stops_before_it_starts_anything(tmp_path):
    result = benchmark(tmp_path / "output", "", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "torch finds no GPU" in result.stderr
    assert not (tmp_path / "output").exists()


def test_a_hit_is_judged_against_offloading_only_if_both_passed_their_checks():
    results = Results({})
    for contender, status, samples in [
        ("kvd", Status.DONE, [30.0, 31.0]),
        ("offload", Status.DONE, [20.0, 21.0]),
        ("offload-simple", Status.DONE, [40.0, 41.0]),
        ("offload-sync", Status.FAILED, [1.0, 2.0]),
    ]:
        measurement = Measurement(Kind.HIT, 1024, samples, [])
        results.record(contender, "ttft", Outcome(status, None, [measurement]))
    verdicts = {row.beside: row.is_met for row in table.rows(results)}
    assert verdicts == {"vLLM offloading": False, "vLLM simple offloading": True}
