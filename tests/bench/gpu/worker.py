"""Runs in vLLM's worker, which imports it for --worker-extension-cls before it loads the model."""

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

# Above 1, attention is sharp enough for single tokens of a long prompt to matter.
GAIN = 1.6


@register_model_loader("seeded")
class SeededLoader(BaseModelLoader):
    """Random weights, the same in every engine.

    vLLM's dummy weights are so small that the output ignores the KV cache.
    """

    def download_model(self, model_config):
        pass

    def load_weights(self, model, model_config):
        for name, parameter in model.named_parameters():
            weight = parameter.data
            if weight.dim() == 1:  # Llama has no biases, so this is a norm's scale
                weight.fill_(1)
                continue
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            weight.normal_(std=GAIN / weight.shape[1] ** 0.5, generator=generator)


class Extension:
    @torch.inference_mode()
    def erase_kv_cache(self):
        """Zero the bytes of the KV cache, unknown to the scheduler."""
        layers = self.vllm_config.compilation_config.static_forward_context
        self._finish_device_work()
        for layer in layers.values():
            layer.kv_cache.zero_()
        self._finish_device_work()

    def _finish_device_work(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()
