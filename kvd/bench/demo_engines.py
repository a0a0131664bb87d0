"""A demo with real engines: one computes a prompt, and one on another daemon reuses it."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from kvd.config.errors import StartError
from kvd_client import KvdError

from . import launch, sglang_server, vllm_server
from .workload import require_memory

_POOL_SIZE = 512 << 20

# Starts an engine, given its daemon's run directory and the path of its log.
Start = Callable[[str, Path], AbstractContextManager[vllm_server.Server | sglang_server.Server]]


def run_vllm() -> None:
    _run("vLLM", lambda run_dir, log: vllm_server.launch(vllm_server.connector(run_dir), log))


def run_sglang() -> None:
    _run("SGLang", lambda run_dir, log: sglang_server.launch(sglang_server.linker(run_dir), log))


def _run(engine_name: str, start: Start) -> None:
    package = engine_name.lower()
    if not importlib.util.find_spec(package):
        raise StartError(
            f"this demo needs {engine_name} for the CPU; "
            f"`make demo-{package}` in kvd's source installs one"
        )
    require_memory(6 << 30, "close other programs")
    print(
        f"Starting daemons A and B, and on each one {engine_name} server for {vllm_server.MODEL} "
        "(about a minute)."
    )
    with (
        launch.two_daemons(_POOL_SIZE) as (daemon_a, daemon_b),
        launch.scratch() as logs,
        start(daemon_a.status()["run_dir"], logs / "a") as engine_a,
        start(daemon_b.status()["run_dir"], logs / "b") as engine_b,
    ):
        for engine in (engine_a, engine_b):
            engine.wait()
            engine.complete("A first request is slow, so this one is not measured.")
        prompt = _long_prompt()
        cold = engine_a.complete(prompt)
        warm = engine_b.complete(prompt)
    print(f"The prompt has {cold.prompt_tokens} tokens.")
    for name, completion in (("engine A, cold", cold), ("engine B, through kvd", warm)):
        print(
            f"  {name:<22} first token in {completion.first_token_seconds:6.2f} s, "
            f"{completion.cached_tokens:4} tokens cached"
        )
    if not warm.cached_tokens:
        raise KvdError("engine B got no hit")
    if warm.tokens != cold.tokens:
        raise KvdError(f"the engines' answers differ: {cold.text!r} and {warm.text!r}")
    print(f"Both gave the same {len(cold.tokens)} tokens: {cold.text!r}")


def _long_prompt() -> str:
    facts = [f"Locker {number} holds {number * 37 % 101} books. " for number in range(1, 177)]
    return "".join(facts) + "Locker 3 holds"
