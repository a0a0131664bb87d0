"""Counts the forward passes of vLLM's real scheduler when its KV cache is too small for its batch.

No model runs. A copy is reported a fixed number of steps after it began, and a lookup is answered
at once or only by the next step. So the count does not depend on the machine.
"""

import random
import time
from collections import deque
from contextlib import closing
from unittest import mock

from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from kvd_client.engine.lookups import Lookups

from .made_up import fresh
from .simulator import Simulator, make_config


class _Counting(Simulator):
    forward_passes = 0
    step_began_at = 0.0

    def delay_reports(self, steps):
        """On a GPU a store's fence fires after its own step's poll, so `steps` is at least 1."""
        copies = self.workers[0]._worker._copies
        add_store, poll = copies.add_store, copies.poll
        by_step = deque([] for _ in range(steps + 1))

        def late_poll():
            for job, futures in by_step.popleft():
                assert all(future.wait(30) for future in futures)
                add_store(job, futures)
            by_step.append([])
            return poll()

        copies.add_store = lambda *store: by_step[-1].append(store)
        copies.poll = late_poll

    def submit(self, prompt, max_tokens):
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        request = Request(str(prompt), prompt, sampling, None, block_hasher=self._hasher)
        self.scheduler.add_request(request)

    def _execute(self, planned):
        self.forward_passes += bool(planned.total_num_scheduled_tokens)
        return super()._execute(planned)

    def _begin_step(self):
        self.step_began_at = time.monotonic()
        return super()._begin_step()

    def _forward(self, planned, request_id, count):
        request = self.scheduler.requests[request_id]
        return [] if request.num_computed_tokens < request.num_tokens else [7]


def forward_passes(directory, run_dir, *, lag=2, slow_lookups=False, requests=576, seed=1):
    """With no `run_dir`, the engine has no connector. No two prompts share a block."""
    config = make_config(directory, run_dir, chunk=2048, max_len=2048, overlap=True)
    config.scheduler_config.max_num_seqs = 128
    if run_dir is None:
        config.kv_transfer_config = None
    lengths = random.Random(seed)
    is_settled = Lookups.is_settled

    def settle_on_time(lookups, request_id):
        lookup = lookups._open[request_id]
        if slow_lookups and lookup.renewed_at > engine.step_began_at:
            return False
        lookup.wait(30)
        return is_settled(lookups, request_id)

    with (
        closing(_Counting(config, blocks=2500)) as engine,
        mock.patch.object(Lookups, "is_settled", settle_on_time),
    ):
        if run_dir:
            engine.delay_reports(lag)
        for _ in range(requests):
            engine.submit(fresh(lengths.randint(100, 300)), lengths.randint(300, 700))
        while engine.busy:
            engine.step()
        return engine.forward_passes
