"""A real vLLM server on the CPU, in a process of its own."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import StartError
from .launch import child

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes a public address to find its own
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_FLAGS = (
    "--host=127.0.0.1 --served-model-name=model --dtype=float32 --enforce-eager --max-model-len=4096 "
    "--kv-cache-memory-bytes=536870912 --enable-prompt-tokens-details"
)
_TIMEOUT = 600
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Completion(NamedTuple):
    tokens: list[int]
    text: str
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float


class Server:
    def __init__(self, process: subprocess.Popen[bytes], url: str, log: Path) -> None:
        self.process = process
        self.url = url
        self.log = log

    def wait(self, timeout: float = _TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _direct.open(f"{self.url}/health", timeout=timeout):
                return
            time.sleep(0.2)
        raise StartError(f"vLLM did not start. Its log ends:\n{self.log.read_text()[-4000:]}")

    def complete(self, prompt: str | list[int], max_tokens: int = 12, **extra: Any) -> Completion:
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "return_token_ids": True,
            **extra,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), headers
        )
        start = time.perf_counter()
        with _direct.open(request, timeout=_TIMEOUT) as lines:
            events = [
                (time.perf_counter(), json.loads(line[5:]))
                for line in lines
                if line.startswith(b"data: {")
            ]
        choices = [choice for _, event in events for choice in event["choices"]]
        usage = events[-1][1]["usage"]
        return Completion(
            [token for choice in choices for token in choice["token_ids"]],
            "".join(choice["text"] for choice in choices),
            usage["prompt_tokens"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            events[0][0] - start,
        )


def connector(run_dir: str | Path, role: str = "kv_both", **options: Any) -> dict[str, Any]:
    extra = {"run_dir": str(run_dir), **options}
    return {"kv_connector": "KvdConnector", "kv_role": role, "kv_connector_extra_config": extra}


@contextmanager
def launch(
    transfer: Mapping[str, Any],
    log: Path,
    *flags: str,
    model: str = MODEL,
    variables: Mapping[str, str] = {},
) -> Iterator[Server]:
    """Call `wait` before the first request; servers launched together start side by side."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        f"--port={port}",
        *_FLAGS.split(),
    ]
    command += [*["--kv-transfer-config", json.dumps(transfer)] * bool(transfer), *flags]
    with child(command, log, {**VARIABLES, **variables}) as process:
        yield Server(process, f"http://127.0.0.1:{port}", log)
