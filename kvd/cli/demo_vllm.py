"""`kvd demo --vllm`: one engine computes a prompt, and another, on another daemon, need not."""

import importlib.util

from kvd_client import KvdError

from ..errors import StartError
from . import launch, vllm_server
from .workload import require_memory

_POOL_SIZE = 512 << 20


def run() -> None:
    if not importlib.util.find_spec("vllm"):
        raise StartError(
            "this demo needs vLLM with CPU kernels; `make demo-vllm` in kvd's source installs one"
        )
    require_memory(6 << 30, "close other programs")
    print(
        f"Starting daemons A and B, and on each a vLLM server for {vllm_server.MODEL} (about a minute)."
    )
    with (
        launch.two_daemons(_POOL_SIZE) as (a, b),
        launch.scratch() as logs,
        vllm_server.launch(vllm_server.connector(a.status()["run_dir"]), logs / "a") as first,
        vllm_server.launch(vllm_server.connector(b.status()["run_dir"]), logs / "b") as second,
    ):
        for server in (first, second):
            server.wait()
            server.complete("A first request is slow, so this one is not measured.")
        prompt = "".join(
            f"Locker {number} holds {number * 37 % 101} books. " for number in range(1, 177)
        )
        prompt += "Locker 3 holds"
        cold, warm = first.complete(prompt), second.complete(prompt)
    print(f"The prompt has {cold.prompt_tokens} tokens.")
    for name, each in (("engine A, cold", cold), ("engine B, through kvd", warm)):
        print(
            f"  {name:<22} first token in {each.first_token_seconds:6.2f} s, {each.cached_tokens:4} tokens cached"
        )
    if not warm.cached_tokens:
        raise KvdError("engine B got no hit")
    if warm.tokens != cold.tokens:
        raise KvdError(f"the engines' answers differ: {cold.text!r} and {warm.text!r}")
    print(f"Both gave the same {len(cold.tokens)} tokens: {cold.text!r}")
