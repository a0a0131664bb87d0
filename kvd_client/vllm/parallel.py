"""Turns tensor and pipeline parallelism into rectangles. Nothing after this file knows of ranks' roles."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import vllm.distributed
from msgspec.structs import replace

from ..layout import Layout
from .pages import Pages
from .support import refuse

T = TypeVar("T")
_KV_HEADS = re.compile("(key_value|kv)_heads|n_heads_in_group|query_groups")


class Share(NamedTuple):
    """One rank's part in one cache group. It has a layout for every segment, even one that it has no layers of."""

    loads: list[Layout]
    stores: list[Layout]  # without the segments that a rank with the same bytes stores
    turn: int  # among the `turns` ranks that have the same bytes of every segment
    turns: int
    segments: list[tuple[str, list[str]]]  # the encoding and the layers of each, in the whole model
    formats: list[str]  # of each segment, as in `Pages`


class _Segment(NamedTuple):
    key: tuple[int, str, int]  # group, encoding, and its number among equals
    layers: list[str]
    layout: Layout
    replicas: int
    format: str


def gather(config: Any, kind: str, value: T) -> list[T]:
    """Every rank's value, in this rank's "tp" or "pp" group."""
    if _size(config, kind) == 1:
        return [value]
    values = [value] * _size(config, kind)
    torch.distributed.all_gather_object(values, value, _group(kind).cpu_group)
    return values


def gather_all(config: Any, value: T) -> list[T]:
    return [each for stage in gather(config, "pp", gather(config, "tp", value)) for each in stage]


def position(config: Any) -> tuple[int, int]:
    """This rank's place in `gather_all`'s list, and that list's length."""
    size = _size(config, "tp")
    return _rank(config, "pp") * size + _rank(config, "tp"), _size(config, "pp") * size


def require_one_node(config: Any) -> None:
    if len(set(gather_all(config, Path("/proc/sys/kernel/random/boot_id").read_text()))) > 1:
        refuse(
            "an engine whose tensor or pipeline ranks are on several nodes",
            "Keep each engine on one node; data-parallel ranks may be anywhere",
        )


def shares_of(config: Any, groups: int, pages: list[Pages]) -> list[Share]:
    tp_rank = _rank(config, "tp")
    pp_rank = _rank(config, "pp")
    stages = gather(config, "pp", list(_segments(config, pages, tp_rank)))
    shares = []
    for group in range(groups):
        loads, replicas, segments, formats = [], [], [], []
        for key in sorted({each.key for stage in stages for each in stage if each.key[0] == group}):
            parts = [next((each for each in stage if each.key == key), None) for stage in stages]
            layers = [part.layers if part else [] for part in parts]
            some, first = (
                parts[pp_rank] or next(filter(None, parts)),
                sum(map(len, layers[:pp_rank])),
            )
            total = sum(map(len, layers))
            loads.append(
                replace(
                    some.layout, layers=len(layers[pp_rank]), first_layer=first, total_layers=total
                )
            )
            replicas.append(some.replicas)
            formats.append(some.format)
            segments.append((key[1], [name for stage in layers for name in stage]))
        turns = math.gcd(*replicas)
        stores = [
            each if tp_rank % count < turns else replace(each, layers=0)
            for each, count in zip(loads, replicas, strict=True)
        ]
        shares.append(Share(loads, stores, tp_rank % turns, turns, segments, formats))
    return shares


def _segments(config: Any, pages: list[Pages], rank: int) -> Iterator[_Segment]:
    size, seen = _size(config, "tp"), Counter[tuple[int, str]]()
    for each in pages:
        shards = _shards(config, each.spec)
        shards = shards if shards and not size % shards else size
        heads = each.layout.heads
        layout = replace(
            each.layout, first_head=rank * shards // size * heads, total_heads=shards * heads
        )
        extent = f"{shards * heads} in all" if each.by_head else f"{shards} shards"
        encoding = f"{each.encoding}, {extent}"
        seen[each.group, encoding] += 1
        key = each.group, encoding, seen[each.group, encoding]
        yield _Segment(key, each.layers, layout, size // shards, f"{each.format}, {extent}")


def _shards(config: Any, spec: Any) -> int | None:
    """How many different pages the ranks can have, if that is known. To doubt costs only room."""
    if not hasattr(spec, "num_kv_heads"):
        return 1 if spec.tp_replicated else None
    if spec.max_tp_shards or type(spec).__name__ == "MLAAttentionSpec":
        return int(spec.max_tp_shards or 1)
    # A layer does not say how many heads the model has, so every layer must have the same number.
    heads = config.model_config.get_total_num_kv_heads()
    models = [config.model_config, getattr(config.speculative_config, "draft_model_config", None)]
    stated = [
        count for each in models if each for count in _stated_heads(each.hf_text_config.to_dict())
    ]
    same = all(count == heads for count in stated) and all(
        each.get_total_num_kv_heads() == heads for each in models if each
    )
    return int(heads) if same and spec.num_kv_heads == 1 else None


def _stated_heads(value: Any) -> Iterator[Any]:
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, each in items:
        if each is not None and _KV_HEADS.search(str(key)):
            yield each
        yield from _stated_heads(each)


def _rank(config: Any, kind: str) -> int:
    return int(_group(kind).rank_in_group) if _size(config, kind) > 1 else 0


def _size(config: Any, kind: str) -> int:
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size if kind == "tp" else parallel.pipeline_parallel_size)


def _group(kind: str) -> Any:
    return getattr(vllm.distributed, f"get_{kind}_group")()
