"""Names the weights and the adapters by checksums of what is in memory.

SGLang's hashes cover no weights, and an adapter only by its name and path. A checksum is right
however the weights got there, so an updated engine shares with one that started with those weights.

What must stay true: after the weights have been touched, nothing is cached until the engine holds
no KV from before that.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt import runtime_context as context
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from ..engine.identity import digest_of, text_of
from ..pytorch import checksums
from . import compat

_KV_SCALES = ("k_scale", "v_scale", "k_scale_float", "v_scale_float")
_UNREADABLE = "kvd cannot read all of its weights; set weights_id, which holds until an update"
_OUT_OF_STEP = "with data-parallel attention, kvd cannot name weights after an update; restart it"


class Name(NamedTuple):
    text: str
    doubt: str | None = None  # why the text is random


class Weights:
    def __init__(self, engine: compat.Engine, weights_id: str | None) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self._engine = engine
        self._has_old_kv = False
        self._name: Name | None = (
            Name(weights_id) if weights_id else self._read(compat.model_ranks())
        )
        self._adapters: dict[str, tuple[weakref.ref[Any], bytes | None]] = {}  # by id
        engine.before_weights_change(self._note_change)

    def name(self) -> Name | None:
        """None while nothing may be cached. Every rank must call this at once."""
        self._has_old_kv = self._has_old_kv and self._engine.holds_kv()
        if self._name is None and not self._has_old_kv and not self._engine.is_receiving_weights:
            # Other groups of ranks have some of the experts, and are busy with other requests.
            is_divided = context.get_parallel().attn_dp_enabled
            self._name = (
                _random(_OUT_OF_STEP) if is_divided else self._read(compat.attention_ranks())
            )
        return self._name

    def salt_of(self, lora_id: str | None) -> bytes | None:
        """None for an adapter that is not in memory, or that the engine may have old KV of."""
        if lora_id is None:
            return b""
        adapter = self._engine.runner.lora_manager.loras.get(lora_id)
        if adapter is None:
            return None
        known, salt = self._adapters.get(lora_id, (None, None))
        if known is None or known() is not adapter:
            present = _digest_adapter(adapter)
            salt = present if known is None or present == salt else None
            self._adapters[lora_id] = (weakref.ref(adapter), salt)
        return salt

    def note_flush(self) -> None:
        self._has_old_kv = False
        self._adapters.clear()

    def _note_change(self) -> None:
        self._name = None
        self.on_change()
        self._has_old_kv |= self._engine.holds_kv()

    def _read(self, ranks: Any) -> Name:
        digests = compat.gather(_digest_model(self._engine.runner.model), ranks)
        return Name(digest_of(text_of(digests))) if all(digests) else _random(_UNREADABLE)


def _random(doubt: str) -> Name:
    names = compat.gather(f"private {os.urandom(16).hex()}", compat.attention_ranks())
    return Name(names[0], doubt)


def _digest_model(model: Any) -> str | None:
    """None if some weights are where they cannot be read."""
    settings = context.get_exec()
    are_elsewhere = (
        settings.moe.kt_weight_path
        or settings.moe.enable_paged_experts
        or settings.offload.offload_group_size > 0
        or settings.offload.ple_offload_embedding
        or settings.offload.engram_config
    )
    if are_elsewhere or any(map(_hides_its_weights, model.modules())):
        return None
    try:
        checksum = checksums.checksum_of({"model": model})
    except Exception:  # noqa: BLE001  # no kind of tensor may take the engine down
        return None
    scales = [vars(module).get(name) for module in model.modules() for name in _KV_SCALES]
    numbers = [scale for scale in scales if isinstance(scale, float)]
    return None if checksum.is_partial else f"{checksum.local.hex()} {numbers}"


def _hides_its_weights(module: Any) -> bool:
    """Some kernels delete a layer's matrices, and keep a packed form of them elsewhere."""
    return isinstance(module, LinearBase | FusedMoE) and not any(
        parameter.dim() > 1 and parameter.numel() and "scale" not in name and "bias" not in name
        for name, parameter in module.named_parameters()
    )


def _digest_adapter(adapter: Any) -> bytes:
    tables = [layer.weights for layer in adapter.layers]
    tables += [adapter.embedding_layers, adapter.added_tokens_embeddings]
    tensors = {
        f"{number} {name}": tensor
        for number, table in enumerate(tables)
        for name, tensor in sorted(table.items())
    }
    applied_to = sorted(context.get_lora().lora_target_modules or ())
    described = [checksums.digest_of(tensors).hex(), adapter.scaling, applied_to]
    return bytes.fromhex(digest_of(text_of([*described, adapter.config.hf_config])))
