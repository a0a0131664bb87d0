"""The sessions that are replayed, and the models that serve them."""

import dataclasses
from typing import NamedTuple

from bench.gpu.workload import LLAMA_3_8B, TINY, Workload


class Traffic(NamedTuple):
    """Each turn's prompt is the one before, the answer to it, and a new message."""

    sessions: int
    turns: int
    system_tokens: int  # which all sessions share
    first_tokens: int  # the first message
    message_tokens: int  # each later one, on average
    output_tokens: int  # on average
    pause_seconds: float  # from an answer to the next turn, on average

    @property
    def longest_request(self):
        """Lengths vary by up to a half."""
        growth = self.turns * (self.message_tokens + self.output_tokens)
        return self.system_tokens + self.first_tokens + growth * 3 // 2


class Scale(NamedTuple):
    """A model, the sizes of its caches, and traffic that does not fit into vLLM's own."""

    workload: Workload
    traffic: dict[str, Traffic]

    def sized_workload(self):
        longest = max(traffic.longest_request for traffic in self.traffic.values())
        return dataclasses.replace(self.workload, prefix_lengths=(longest,))


_SMOLLM2_135M = dataclasses.replace(
    TINY,
    name="SmolLM2 135M's shape",
    layers=30,
    hidden_size=576,
    intermediate_size=1536,
    heads=9,
    kv_heads=3,
    vocabulary=49_152,
    cache_tokens=4 << 10,
    pool_tokens=32 << 10,
    document_tokens=256,
    prefill_batch=2,
    output_tokens=16,
)

SCALES = {
    "cuda": Scale(
        dataclasses.replace(LLAMA_3_8B, cache_tokens=96 << 10, pool_tokens=384 << 10),
        {
            "agents": Traffic(12, 10, 2048, 12_288, 1024, 128, 0.5),
            "chat": Traffic(64, 5, 512, 768, 384, 256, 2.0),
        },
    ),
    "cpu": Scale(
        _SMOLLM2_135M,
        {
            "agents": Traffic(5, 8, 256, 1024, 128, 16, 0.5),
            "chat": Traffic(10, 4, 128, 256, 96, 24, 2.0),
        },
    ),
    "trial": Scale(
        dataclasses.replace(TINY, cache_tokens=1280, output_tokens=4),
        {"agents": Traffic(4, 3, 128, 384, 64, 4, 0.0), "chat": Traffic(6, 2, 0, 300, 32, 4, 0.0)},
    ),
}
