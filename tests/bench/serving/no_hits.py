"""What kvd costs an engine whose prompts never repeat, by the clock and in CPU time."""

import itertools
import time
from collections import defaultdict
from functools import partial

import psutil

from bench.gpu.contenders import Deployment
from bench.report import Row, in_turns

from . import contenders

_SETTLE_SECONDS = 0.1  # for the last stores, whose CPU time counts too


def rows(setup, logs):
    workload = setup.workload
    cpu_rates = defaultdict(list)

    def rate(name, engine, processes, seeds):
        prompts = [
            workload.prompt(f"no hits {next(seeds)}", workload.document_tokens)
            for _ in range(workload.prefill_batch)
        ]
        cpu_before = _cpu_seconds(processes)
        start = time.perf_counter()
        tokens = engine.generate(prompts, workload.output_tokens)["usage"]["total_tokens"]
        seconds = time.perf_counter() - start
        time.sleep(_SETTLE_SECONDS)
        cpu_rates[name].append(tokens / (_cpu_seconds(processes) - cpu_before))
        return tokens / seconds

    with Deployment(setup, logs / "kvd") as ours, Deployment(setup, logs / "none") as theirs:
        (with_kvd,) = contenders.kvd(ours, 1)
        (plain,) = contenders.no_connector(theirs, 1)
        turns = {}
        for name, engine, deployment in [("kvd", with_kvd, ours), ("none", plain, theirs)]:
            engine.wait(setup.start_timeout)
            server = psutil.Process(engine.process.pid)
            others = [psutil.Process(process.pid) for process in deployment.other_processes]
            processes = [server, *server.children(recursive=True), *others]
            turns[name] = partial(rate, name, engine, processes, itertools.count())
        rates = in_turns(setup.rounds, **turns)
    yield Row(
        "No hits, by the clock", "tokens/s", rates["kvd"], "no connector", rates["none"], 0.99
    )
    work = "No hits, for each second of CPU time"
    yield Row(work, "tokens/s", cpu_rates["kvd"][1:], "no connector", cpu_rates["none"][1:], 0.99)


def _cpu_seconds(processes):
    return sum(process.cpu_times().user + process.cpu_times().system for process in processes)
