"""kvd under real vLLM on a GPU, beside no connector, vLLM's offloading, LMCache and NIXL."""

import argparse
import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from . import table
from .arguments import parse_with_server_flags
from .contenders import CONTENDERS, Deployment, Unavailable
from .engine import Setup, last_line
from .parts import PARTS
from .results import Outcome, Results, Status
from .workload import LLAMA_3_8B, TINY

DESCRIBE_ENGINE = """
import importlib.metadata, json, torch
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
vllm = importlib.metadata.version("vllm")
print(json.dumps({"device": gpu, "vllm": vllm, "torch": torch.__version__}))
"""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--rounds", type=int, default=7)
    add("--layers", type=int, help="fewer layers, for a card with less memory")
    add("--compile", action="store_true", help="use torch.compile, as vLLM does by default")
    add("--start-timeout", type=float, default=240, help="seconds for a server to start")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a trial with a tiny model")
    add("--output", type=Path, default=Path("build/bench-gpu"), help="for results and logs")
    add("--append", action="store_true", help="keep the other results that are in --output")
    arguments = parse_with_server_flags(parser)
    if arguments.layers is not None and arguments.layers < 1:
        parser.error("a model needs at least one layer")
    offered = {part for name in arguments.contenders for part in CONTENDERS[name].parts}
    if offered.isdisjoint(arguments.parts):
        parser.error(f"these contenders have only the parts {', '.join(sorted(offered))}")
    return arguments


def make_setup(arguments):
    on_gpu = arguments.device == "cuda"
    workload = LLAMA_3_8B if on_gpu else TINY
    return Setup(
        workload=dataclasses.replace(workload, layers=arguments.layers or workload.layers),
        on_gpu=on_gpu,
        engine_python=arguments.engine_python,
        vllm_flags=arguments.vllm_flags,
        kvd_flags=arguments.kvd_flags,
        rounds=arguments.rounds,
        compiles=arguments.compile,
        start_timeout=arguments.start_timeout,
    )


def find_conditions(setup):
    command = [setup.engine_python, "-c", DESCRIBE_ENGINE]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{setup.engine_python} needs vLLM and torch: {last_line(result.stderr)}")
    conditions = json.loads(last_line(result.stdout))
    if not setup.on_gpu:
        conditions["device"] = "The CPU (a trial, which says nothing of a GPU)"
    elif not conditions["device"]:
        sys.exit(
            "torch finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "or try the benchmark on the CPU with --device cpu."
        )
    conditions["workload"] = dataclasses.asdict(setup.workload)
    conditions["rounds"] = setup.rounds
    conditions["compiles"] = setup.compiles
    conditions["vllm_flags"] = setup.vllm_flags
    return json.loads(json.dumps(conditions))  # as they will be read back


def open_results(path, conditions, append):
    if not (append and path.exists()):
        return Results(conditions)
    results = Results.read(path)
    changed = [name for name, value in conditions.items() if results.conditions.get(name) != value]
    if changed:
        sys.exit(f"{path} differs in {', '.join(changed)}. Drop --append, or change --output.")
    return results


def failure(error, logs):
    """Keep the whole story in the logs, and its first line for the report."""
    with (logs / "benchmark.log").open("a") as log:
        traceback.print_exception(error, file=log)
    first_line = str(error).partition("\n")[0].removesuffix(" Its log ends:")
    return Outcome(Status.FAILED, f"{type(error).__name__}: {first_line} (see {logs})")


def run_part(part, setup, engines, logs):
    measurements = []
    try:
        for engine in engines:
            engine.reset_prefix_cache()
        measurements.extend(PARTS[part](setup, *engines))
    except Exception as error:  # noqa: BLE001  # the other parts may still work
        outcome = failure(error, logs)
        outcome.measurements = measurements
        return outcome
    for measurement in measurements:
        if measurement.problems:
            reason = f"{measurement.kind}, {measurement.size}: {'; '.join(measurement.problems)}"
            return Outcome(Status.FAILED, reason, measurements)
    return Outcome(Status.DONE, None, measurements)


def run_contender(name, parts, setup, logs, record):
    """Call `record` with each part's outcome as soon as it is known."""
    try:
        with Deployment(setup, logs) as deployment:
            engines = CONTENDERS[name].start(deployment)
            for engine in engines:
                engine.wait(setup.start_timeout)
            for part in parts:
                record(name, part, run_part(part, setup, engines, logs))
        return
    except Unavailable as reason:
        outcome = Outcome(Status.NOT_RUN, str(reason))
    except Exception as error:  # noqa: BLE001  # the other contenders may still work
        outcome = failure(error, logs)
    for part in parts:
        record(name, part, outcome)


def main():
    arguments = parse_arguments()
    setup = make_setup(arguments)
    path = arguments.output / "results.json"
    results = open_results(path, find_conditions(setup), arguments.append)
    start = time.monotonic()
    statuses = set()

    def record(name, part, outcome):
        statuses.add(outcome.status)
        results.record(name, part, outcome)
        results.rows = [table.as_data(row) for row in table.rows(results)]
        results.write(path)
        path.with_suffix(".md").write_text(table.text(results))
        seconds = time.monotonic() - start
        print(f"{seconds:4.0f} s  {name}, {part}: {outcome.status}", file=sys.stderr)

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        for name in dict.fromkeys(arguments.contenders):
            parts = [part for part in CONTENDERS[name].parts if part in arguments.parts]
            if parts:
                logs = arguments.output / "logs" / name
                if not arguments.append:
                    shutil.rmtree(logs, ignore_errors=True)
                run_contender(name, parts, setup, logs, record)
    finally:
        print(f"{table.text(results)}\nSamples and logs are in {arguments.output}.")
    return int(Status.FAILED in statuses or Status.DONE not in statuses)


if __name__ == "__main__":
    sys.exit(main())
