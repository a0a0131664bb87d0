"""Checksums of the weights in a worker's memory, over every byte, at the speed of that memory.

A tensor is read as rows of 64-bit words, which are summed where they lie. There are two results:

- The portable sum weighs a word by its row modulo 8 and its column modulo 4. Engines cut shards
  at multiples of those, so the shards' sums add up to the same value at any tensor-parallel size.
- The local digest weighs every row and every column differently, so it notices any rearrangement.

They guard against mistakes, not against someone who wants a collision.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_ROW_PERIOD = 8
_COLUMN_PERIOD = 4
_WORD_BYTES = 8
_WEIGHT_NAMES = ("weight", "w13_weight", "w2_weight")
_ODD_MULTIPLIER = 0x2545F4914F6CDD1D


class Checksum(NamedTuple):
    local: bytes = b""
    portable: Mapping[str, int] = {}  # by tensor
    is_partial: bool = True  # some weights are kept where they cannot be read


def checksum_of(models: Mapping[str, Any]) -> Checksum:
    sums = {}
    is_partial = False
    with torch.inference_mode():
        for prefix, model in models.items():
            is_partial |= any(map(_has_wrapped_weights, model.modules()))
            for name, tensor in _tensors_of(model):
                if tensor.numel():
                    # A LoRA wrapper adds to the names, and an engine without LoRA has the same KV.
                    sums[f"{prefix}.{name}".replace(".base_layer", "")] = _sums(tensor)
                elif name.rpartition(".")[2] in _WEIGHT_NAMES:
                    # The weight has been packed for a kernel, which keeps it elsewhere.
                    is_partial = True
        values = {name: tensor_sums.tolist() for name, tensor_sums in sums.items()}
    local = hashlib.sha256(repr(values).encode()).digest()
    portable = {name: portable_sum for name, (portable_sum, _, _) in values.items()}
    return Checksum(local, portable, is_partial)


def digest_of(tensors: Mapping[str, Any]) -> bytes:
    """Like a checksum's local digest, for tensors that are not part of a model."""
    values = {name: _sums(tensor).tolist() for name, tensor in tensors.items() if tensor.numel()}
    return hashlib.sha256(repr(values).encode()).digest()


def of_whole_model(ranks: Iterable[Checksum]) -> str:
    """Ranks that hold the same copy of a tensor count once."""
    shards = defaultdict(set)
    for checksum in ranks:
        for name, value in checksum.portable.items():
            shards[name].add(value)
    totals = sorted((name, sum(values) % 2**64) for name, values in shards.items())
    return hashlib.sha256(repr(totals).encode()).hexdigest()


def _has_wrapped_weights(module: Any) -> bool:
    """Some MXFP4 kernels delete their parameters, and keep objects of their own in their place."""
    return any(vars(module).get(name) is not None for name in _WEIGHT_NAMES)


def _tensors_of(model: Any) -> Iterator[tuple[str, Any]]:
    """Its parameters, and the scales and biases that checkpoints fill but that are buffers."""
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "__tensor_flatten__"):  # a quantized type that wraps plain tensors
            for inner in parameter.__tensor_flatten__()[0]:
                yield f"{name}.{inner}", getattr(parameter, inner)
        else:
            yield name, parameter.data
    for name, buffer in model.named_buffers():
        is_float_vector = buffer.dim() <= 1 and buffer.is_floating_point()
        if is_float_vector and name.endswith(("scale", "scalar", "bias")):
            yield name, buffer


def _sums(tensor: Any) -> Any:
    """Three words: the portable sum, a sum by column and a sum by row."""
    words = _as_words(tensor)
    columns = words.shape[1]
    by_column = words.view(-1, _ROW_PERIOD * columns).sum(0)
    by_phase = by_column.view(_ROW_PERIOD, -1, _COLUMN_PERIOD).sum(1)
    return torch.stack(
        [_weighted(by_phase.flatten()), _weighted(by_column), _weighted(words.sum(1))]
    )


def _as_words(tensor: Any) -> Any:
    """The tensor's bytes as rows of 64-bit words, padded with zeros to whole periods."""
    in_memory_order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    dense = tensor.permute(in_memory_order).contiguous()
    shortest_row = _COLUMN_PERIOD * _WORD_BYTES
    row_bytes = dense.shape[-1] * dense.element_size() if dense.dim() > 1 else shortest_row
    if row_bytes % shortest_row:
        row_bytes = shortest_row
    raw = dense.view(-1).view(torch.uint8)
    padding = -raw.numel() % (_ROW_PERIOD * row_bytes)
    if padding or raw.storage_offset() % _WORD_BYTES:
        raw = torch.cat([raw, raw.new_zeros(padding)])
    return raw.view(torch.int64).view(-1, row_bytes // _WORD_BYTES)


def _weighted(values: Any) -> Any:
    weights = torch.arange(1, len(values) + 1, device=values.device) * _ODD_MULTIPLIER
    weights = (weights ^ (weights >> 29)) | 1  # odd, so that no bit of a value is lost
    return (values * weights).sum()
