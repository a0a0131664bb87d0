"""Real vLLM engines that start in seconds, forked from one process that has imported vLLM.

Each has its scheduler and its workers in processes of their own.
"""

import multiprocessing
import os
import traceback
import uuid
from typing import NamedTuple
from unittest import mock

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.llm_engine",
        "vllm.v1.executor.multiproc_executor",
        "support.cpu_worker",
    ]
)


class Answer(NamedTuple):
    tokens: list[int]
    cached: int
    params: dict | None


class Engine:
    """With no daemon, it has no connector."""

    def __init__(self, model, daemon, **arguments):
        self._pipe, theirs = _context.Pipe()
        run_dir = daemon and str(daemon.run_dir)
        self._process = _context.Process(
            target=_serve, args=(theirs, str(model), run_dir, arguments)
        )
        self._process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        self._process.join(60)
        self._process.kill()

    def __getattr__(self, name):
        """Calls a method of `_Inside`."""

        def call(*arguments, **keywords):
            self._pipe.send((name, arguments, keywords))
            trouble, result = self._pipe.recv()
            assert not trouble, trouble
            return result

        return call


class _Inside:
    """In the engine's process. It steps only while one of these methods runs."""

    def __init__(self, llm):
        self._llm = llm
        self._core = llm.llm_engine.engine_core.engine_core
        self._begun = {}

    def ask(self, prompt, max_tokens=12, params=None, adapter=None, image=None, forget=True):
        """With vLLM's own cache emptied first, unless `forget` is false."""
        if forget and self._llm.llm_engine.vllm_config.cache_config.enable_prefix_caching:
            assert self._llm.reset_prefix_cache()
        inputs = {"prompt_token_ids": prompt} | (
            {"multi_modal_data": {"image": image}} if image else {}
        )
        sampling = _greedy(max_tokens, params)
        (output,) = self._llm.generate(
            inputs, sampling, lora_request=adapter and _lora(adapter), use_tqdm=False
        )
        self.settle()
        return Answer(
            list(output.outputs[0].token_ids), output.num_cached_tokens, output.kv_transfer_params
        )

    def begin(self, prompts, steps):
        """Leaves requests under way, with the loads and stores that they have by then."""
        self._begun = {uuid.uuid4().hex: None for _ in prompts}
        for name, prompt in zip(self._begun, prompts, strict=True):
            self._llm.llm_engine.add_request(name, {"prompt_token_ids": prompt}, _greedy(12))
        for _ in range(steps):
            self._step()
        while self._core.batch_queue and steps:
            self._step()

    def finish(self):
        """The tokens of each request from `begin`."""
        while self._llm.llm_engine.has_unfinished_requests():
            self._step()
        self.settle()
        return list(self._begun.values())

    def settle(self):
        """Until the stores have ended."""
        while self._core.scheduler.has_requests() or self._core.batch_queue:
            self._core.step_fn()

    def erase_kv_cache(self):
        self._core.model_executor.collective_rpc("erase_kv_cache")

    def reload_weights(self, path):
        self._core.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})

    def add_adapter(self, path):
        assert self._core.add_lora(_lora(path))

    def remove_adapter(self):
        assert self._core.remove_lora(1)

    def core(self, method, *arguments, **keywords):
        return getattr(self._core, method)(*arguments, **keywords)

    def _step(self):
        for output in self._llm.llm_engine.step():
            self._begun[output.request_id] = list(output.outputs[0].token_ids)


def _greedy(max_tokens, params=None):
    from vllm import SamplingParams

    extra = params and {"kv_transfer_params": params}
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, extra_args=extra)


def _lora(path):
    from vllm.lora.request import LoRARequest

    return LoRARequest("adapter", 1, path)


def _start(model, run_dir, arguments):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    arguments.pop("prepare", lambda: None)()
    from vllm import LLM
    from vllm.config import KVEventsConfig

    connector = {"kv_connector": "KvdConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {
        "run_dir": run_dir,
        "lookup_timeout": 60,
        "copy_timeout": 60,
        "min_hit_tokens": 0,  # or what is loaded would depend on timings
    } | arguments.pop("options", {})
    if events := arguments.pop("events", None):
        arguments["kv_events_config"] = KVEventsConfig(
            enable_kv_cache_events=True, publisher="zmq", **events
        )
    defaults = {
        "dtype": "float32",
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 128 << 20,
        "block_size": 32,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp",
        "worker_extension_cls": "bench.gpu.worker.Extension",
        "worker_cls": "support.cpu_worker.Worker",
        "kv_transfer_config": run_dir and connector,
    }
    with mock.patch(
        "vllm.v1.executor.multiproc_executor.get_mp_context",
        lambda: multiprocessing.get_context("fork"),
    ):
        return LLM(model, **defaults | arguments)


def _serve(pipe, model, run_dir, arguments):
    inside = _Inside(_start(model, run_dir, arguments))
    try:
        while True:
            name, arguments, keywords = pipe.recv()
            pipe.send((None, getattr(inside, name)(*arguments, **keywords)))
    except EOFError:
        pass
    except Exception:  # noqa: BLE001
        pipe.send((traceback.format_exc(), None))
    finally:
        inside.core("shutdown")
