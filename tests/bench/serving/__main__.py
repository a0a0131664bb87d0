"""Multi-turn sessions against real vLLM servers, with kvd, with LMCache and with no connector."""

import argparse
import json
import signal
import sys
from pathlib import Path
from statistics import median, quantiles

from bench import report
from bench.gpu.arguments import parse_with_server_flags
from bench.gpu.contenders import Deployment, Unavailable
from bench.gpu.engine import Setup

from . import no_hits, replay
from .contenders import CONTENDERS
from .traffic import SCALES

_PARTS = ("agents", "chat", "no-hits")
_HEAD = (
    "| Traffic | Nodes | Connector | TTFT, median | TTFT, p99 | Output tokens a second | "
    "Against no connector | Prompt tokens computed | Same answers |\n" + "|---" * 9 + "|"
)
# In bfloat16 a batch's shape changes the rounding, which can flip a token and all that follow it.
_LEAST_SAME_ON_A_GPU = 0.8


def parse_arguments():
    parser = argparse.ArgumentParser(prog="bench.serving", description=__doc__)
    add = parser.add_argument
    add("--device", choices=SCALES, required=True, help="trial: a tiny model on the CPU")
    add("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    add("--nodes", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    add("--contenders", nargs="+", choices=CONTENDERS, default=["kvd", "lmcache"])
    add("--rounds", type=int, default=30, help="of the part with no hits")
    add("--output", type=Path, default=Path("build/bench-serving"), help="for results and logs")
    return parse_with_server_flags(parser)


def summary(played, reference, on_gpu):
    ttfts = [turn.first_token_seconds for turn in played.turns]
    same = replay.same_answers(played, reference, compared_tokens=1 if on_gpu else None)
    return {
        "ttft_median_seconds": median(ttfts),
        "ttft_p99_seconds": quantiles(ttfts, n=100, method="inclusive")[-1],
        "output_tokens_a_second": played.output_tokens_a_second,
        "computed_share": played.computed_share,
        "requests": len(ttfts),
        "same_answers": same,
        "is_right": same >= len(ttfts) * (_LEAST_SAME_ON_A_GPU if on_gpu else 1),
    }


def replays(arguments, setup, traffics):
    """Yields a result for each replay. The first replay of each traffic has no connector."""
    references = {}
    plain_rates = {}
    for nodes in arguments.nodes:
        for contender in dict.fromkeys(["none", *arguments.contenders]):
            title, start = CONTENDERS[contender]
            with Deployment(setup, arguments.output / f"logs/{contender}-{nodes}") as deployment:
                try:
                    engines = start(deployment, nodes)
                except Unavailable as reason:
                    print(f"{title} is left out: {reason}", file=sys.stderr)
                    continue
                for engine in engines:
                    engine.wait(setup.start_timeout)
                    engine.generate(setup.workload.prompt("warm-up", 300), 2)
                for name, traffic in traffics.items():
                    played = replay.play(
                        name, traffic, setup.workload, engines, references.get(name)
                    )
                    reference = references.setdefault(name, played)
                    rate = played.output_tokens_a_second
                    gain = rate / plain_rates.setdefault((name, nodes), rate)
                    where = {"traffic": name, "nodes": nodes, "connector": title, "gain": gain}
                    yield where | summary(played, reference, setup.on_gpu)


def line(result):
    cells = [
        result["traffic"],
        str(result["nodes"]),
        result["connector"],
        f"{result['ttft_median_seconds']:.2f} s",
        f"{result['ttft_p99_seconds']:.2f} s",
        f"{result['output_tokens_a_second']:.2f}",
        f"{result['gain']:.2f}x",
        f"{result['computed_share']:.0%}",
        f"{result['same_answers']} of {result['requests']}"
        + ("" if result["is_right"] else " **wrong**"),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    scale = SCALES[arguments.device]
    setup = Setup(
        workload=scale.sized_workload(),
        on_gpu=arguments.device == "cuda",
        engine_python=arguments.engine_python,
        vllm_flags=["--enable-prompt-tokens-details", *arguments.vllm_flags],
        kvd_flags=arguments.kvd_flags,
        rounds=arguments.rounds,
        compiles=False,
        start_timeout=600,
    )
    traffics = {name: scale.traffic[name] for name in scale.traffic if name in arguments.parts}
    results = {"replays": [], "no_hits": []}
    print(f"{setup.workload.name}, on {arguments.device}")
    if traffics:
        print(f"\n{_HEAD}")
        for result in replays(arguments, setup, traffics):
            results["replays"].append(result)
            print(line(result), flush=True)
    if "no-hits" in arguments.parts:
        print(f"\n{report.HEAD}")
        for row in no_hits.rows(setup, arguments.output / "logs/no-hits"):
            results["no_hits"].append(row._asdict())
            print(report.line(row), flush=True)
    (arguments.output / "results.json").write_text(json.dumps(results, indent=2))
    print(f"\nResults and logs are in {arguments.output}.")
    return int(not all(result["is_right"] for result in results["replays"]))


if __name__ == "__main__":
    sys.exit(main())
