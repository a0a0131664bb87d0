"""Runs a real vLLM server on the CPU, in a process of its own."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from kvd.config.errors import StartError

from .launch import child, free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Without this, vLLM probes a public address to find its own.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_FLAGS = (
    "--host=127.0.0.1",
    "--served-model-name=model",
    "--dtype=float32",
    "--enforce-eager",
    "--max-model-len=4096",
    "--kv-cache-memory-bytes=536870912",
    "--enable-prompt-tokens-details",
)
_TIMEOUT = 600
# The server is local, so requests must ignore any proxy in the environment.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class _StreamedEvent(NamedTuple):
    arrived_at: float
    data: dict[str, Any]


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
            with suppress(OSError), _opener.open(f"{self.url}/health", timeout=timeout):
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
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), headers
        )
        start = time.perf_counter()
        with _opener.open(request, timeout=_TIMEOUT) as lines:
            events = [
                _StreamedEvent(time.perf_counter(), json.loads(line.removeprefix(b"data:")))
                for line in lines
                if line.startswith(b"data: {")
            ]
        choices = [choice for event in events for choice in event.data["choices"]]
        usage = events[-1].data["usage"]
        details = usage.get("prompt_tokens_details") or {}
        return Completion(
            tokens=[token for choice in choices for token in choice["token_ids"]],
            text="".join(choice["text"] for choice in choices),
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=details.get("cached_tokens", 0),
            first_token_seconds=events[0].arrived_at - start,
        )


def connector(run_dir: str | Path, role: str = "kv_both", **options: Any) -> dict[str, Any]:
    """Return the `--kv-transfer-config` that connects vLLM to the daemon in `run_dir`."""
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
    """Start a server without waiting for it, so that several can start at once.

    Call `wait` before the first request. An empty `transfer` means no KV connector.
    """
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        f"--port={port}",
        *_FLAGS,
    ]
    if transfer:
        command += ["--kv-transfer-config", json.dumps(transfer)]
    command += flags
    with child(command, log, {**VARIABLES, **variables}) as process:
        yield Server(process, f"http://127.0.0.1:{port}", log)
