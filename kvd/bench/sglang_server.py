"""Runs a real SGLang server on the CPU, in a process of its own."""

import json
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvd.config.errors import StartError
from kvd_client import KvdError

from .launch import child, free_port
from .vllm_server import MODEL, Completion

VARIABLES = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "OMP_NUM_THREADS": "1",
    # SGLang wants a NUMA node or a set of cores for each rank. Only its AMX kernels bind to them.
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
    # Without this, SGLang probes a public address to find its own.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}
_ADMIN_KEY = secrets.token_hex()  # Without one, SGLang takes no update of its weights.
_FLAGS = (
    f"--admin-api-key={_ADMIN_KEY}",
    "--host=127.0.0.1",
    "--served-model-name=model",
    "--device=cpu",
    "--dtype=float32",
    "--attention-backend=torch_native",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--max-total-tokens=16384",
    "--max-running-requests=64",
    "--sleep-on-idle",
)
_READY = "The server is fired up"
_TIMEOUT = 600
# The server is local, so requests must ignore any proxy in the environment.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.log = log

    def wait(self, timeout: float = _TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            if _READY in self.log.read_text(errors="replace"):
                return
            time.sleep(0.1)
        # Triton's bindings list their leaks at every exit, which would hide the cause.
        lines = self.log.read_text(errors="replace").splitlines()
        ending = "\n".join(line for line in lines if "leaked" not in line)[-4000:]
        raise StartError(f"SGLang did not start. Its log ends:\n{ending}")

    def post(self, path: str, **body: Any) -> str:
        return self.send("POST", path, body)

    def send(self, method: str, path: str, body: Mapping[str, Any]) -> str:
        with _opener.open(self._request(method, path, body), timeout=_TIMEOUT) as response:
            return str(response.read().decode())

    def complete(self, prompt: str | list[int], max_tokens: int = 12, **extra: Any) -> Completion:
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": True},
            "stream": True,
            **extra,
        }
        start = time.perf_counter()
        with _opener.open(self._request("POST", "/generate", body), timeout=_TIMEOUT) as lines:
            events = [(time.perf_counter(), line) for line in lines if line.startswith(b"data: {")]
        first_arrived_at, _ = events[0]
        _, last_line = events[-1]
        answer = json.loads(last_line.removeprefix(b"data:"))  # Each event repeats those before it.
        if "error" in answer:
            raise KvdError(f"SGLang failed the request: {answer['error']}")
        return Completion(
            tokens=answer["output_ids"],
            text=answer.get("text", ""),
            prompt_tokens=answer["meta_info"]["prompt_tokens"],
            cached_tokens=answer["meta_info"]["cached_tokens"],
            first_token_seconds=first_arrived_at - start,
        )

    def _request(self, method: str, path: str, body: Mapping[str, Any]) -> urllib.request.Request:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_ADMIN_KEY}"}
        data = json.dumps(body).encode()
        return urllib.request.Request(self.url + path, data, headers, method=method)


def linker(run_dir: str | Path, **options: Any) -> dict[str, Any]:
    """Return the linker's config that connects SGLang to the daemon in `run_dir`."""
    return {
        "linker": "KvdLinker",
        "linker_module_path": "kvd_client.sglang",
        "linker_extra_config": {"run_dir": str(run_dir), **options},
    }


def arguments(config: Mapping[str, Any], port: int, model: str) -> list[str]:
    """An empty `config` means no linker."""
    common = [f"--model-path={model}", f"--port={port}", f"--nccl-port={free_port()}", *_FLAGS]
    if not config:
        return common
    return [
        *common,
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={json.dumps(config)}",
    ]


@contextmanager
def launch(
    config: Mapping[str, Any], log: Path, *flags: str, model: str = MODEL
) -> Iterator[Server]:
    """Start a server without waiting for it, so that several can start at once."""
    port = free_port()
    command = [sys.executable, "-m", "sglang.launch_server", *arguments(config, port, model)]
    with child([*command, *flags], log, VARIABLES) as process:
        yield Server(process, port, log)
