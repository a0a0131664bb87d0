"""An engine core and a worker with only what the connector looks for among its callers."""

from unittest import mock

import torch
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerBase


class Core(EngineCore):
    """Its RPCs, versions, pauses and resets are vLLM's own, but reach no worker."""

    def __init__(self, make_scheduler):
        self.model_executor = mock.Mock(is_sleeping=False)
        self.mm_receiver_cache = None
        self.batch_queue = None
        self._weight_version = "default"
        self._checkpoint_state = mock.Mock()  # from 0.35
        self.scheduler = make_scheduler()

    def preprocess_add_request(self, request):
        return request, 0

    def _set_kv_cache_reclaimable(self, _):
        pass


class Model(torch.nn.Module):
    """One tensor-parallel rank's rows of a matrix. Nothing computes with them."""

    def __init__(self, rank, ranks):
        super().__init__()
        self._rank = rank
        self._ranks = ranks
        self.weight = torch.nn.Parameter(torch.empty(64 // ranks, 64))
        self.fill(0)

    def fill(self, seed):
        whole = torch.randn(64, 64, generator=torch.Generator().manual_seed(seed))
        self.weight.data.copy_(whole.chunk(self._ranks)[self._rank])

    def load_weights(self, seed):
        self.fill(seed)


class Worker(WorkerBase):
    def __init__(self, config, model):
        self.vllm_config = config
        self._model = model

    def get_model(self):
        return self._model

    def get_draft_model(self):
        return None

    def register(self, connector, views):
        connector.register_kv_caches(views)
