"""Turns tensor and pipeline parallelism into shards. Nothing after this knows a rank's role.

An entry in the daemon holds one block of the whole model, as a grid of layers and heads. A pipeline
stage has some of the layers, and a tensor-parallel rank has some of the heads. So a rank's shard is
a rectangle in that grid, with one grid for each segment, or kind of page. With fewer KV heads than
ranks, several ranks are replicas with the same rectangle.

What must stay true:

- The ranks' stores together cover every entry, so that it becomes visible.
- Ranks count as replicas only if their bytes are surely equal. Doubt costs only room.
- Every rank makes the same calls of `gather`, in the same order.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import vllm.distributed
from msgspec.structs import replace

from ..engine.attachments import SegmentInfo, Shard
from ..layout import Layout
from .pages import Pages
from .support import refuse

T = TypeVar("T")
_KV_HEADS = re.compile("(key_value|kv)_heads|n_heads_in_group|query_groups")


class Position(NamedTuple):
    rank: int  # the place in `gather_all`'s list
    ranks: int


class _SegmentKey(NamedTuple):
    group: int
    encoding: str
    number: int  # among the segments with the same group and encoding


class _Segment(NamedTuple):
    """The part of a segment that one pipeline stage has."""

    key: _SegmentKey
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
    """Every rank's value, in the whole engine."""
    stages = gather(config, "pp", gather(config, "tp", value))
    return [of_rank for stage in stages for of_rank in stage]


def position(config: Any) -> Position:
    tp_size = _size(config, "tp")
    rank = _rank(config, "pp") * tp_size + _rank(config, "tp")
    return Position(rank, _size(config, "pp") * tp_size)


def require_one_node(config: Any) -> None:
    machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    if len(set(gather_all(config, machine))) > 1:
        refuse(
            "an engine whose tensor or pipeline ranks are on several nodes",
            "Keep each engine on one node; data-parallel ranks may be anywhere",
        )


def shards_of(config: Any, groups: int, pages: list[Pages]) -> list[Shard]:
    """This rank's shard of each cache group."""
    tp_rank = _rank(config, "tp")
    pp_rank = _rank(config, "pp")
    own = {segment.key: segment for segment in _segments(config, pages, tp_rank)}
    stages = gather(config, "pp", own)
    keys = sorted({key for stage in stages for key in stage})
    shards = []
    for group in range(groups):
        segments = [_across_stages(key, stages, pp_rank) for key in keys if key.group == group]
        shards.append(_shard_of(segments, tp_rank))
    return shards


def _across_stages(
    key: _SegmentKey, stages: list[dict[_SegmentKey, _Segment]], pp_rank: int
) -> _Segment:
    """The segment with the layers of all stages, and with the layout of this stage among them."""
    layers_by_stage = [stage[key].layers if key in stage else [] for stage in stages]
    all_layers = [name for layers in layers_by_stage for name in layers]
    # A stage with no layers of the segment still needs its shape, which any other stage has.
    segment = stages[pp_rank].get(key) or next(stage[key] for stage in stages if key in stage)
    layout = replace(
        segment.layout,
        layers=len(layers_by_stage[pp_rank]),
        first_layer=sum(len(layers) for layers in layers_by_stage[:pp_rank]),
        total_layers=len(all_layers),
    )
    return segment._replace(layers=all_layers, layout=layout)


def _shard_of(segments: list[_Segment], tp_rank: int) -> Shard:
    """The ranks that are replicas in every segment divide the stores among them.

    If one segment has further replicas, those do not store it.
    """
    replicas = math.gcd(*(segment.replicas for segment in segments))
    loads = []
    stores = []
    infos = []
    for segment in segments:
        is_spare = tp_rank % segment.replicas >= replicas
        loads.append(segment.layout)
        stores.append(replace(segment.layout, layers=0) if is_spare else segment.layout)
        infos.append(SegmentInfo(segment.key.encoding, segment.layers, segment.format))
    return Shard(loads, stores, tp_rank % replicas, replicas, infos)


def _segments(config: Any, all_pages: list[Pages], tp_rank: int) -> Iterator[_Segment]:
    """Places this rank's heads among those of the whole model."""
    tp_size = _size(config, "tp")
    seen: Counter[tuple[int, str]] = Counter()
    for pages in all_pages:
        shards = _distinct_shards(config, pages.spec)
        if not shards or tp_size % shards:
            shards = tp_size
        replicas = tp_size // shards
        heads = pages.layout.heads
        layout = replace(
            pages.layout, first_head=tp_rank // replicas * heads, total_heads=shards * heads
        )
        extent = f"{shards * heads} in all" if pages.by_head else f"{shards} shards"
        encoding = f"{pages.encoding}, {extent}"
        seen[pages.group, encoding] += 1
        key = _SegmentKey(pages.group, encoding, seen[pages.group, encoding])
        yield _Segment(key, pages.layers, layout, replicas, f"{pages.format}, {extent}")


def _distinct_shards(config: Any, spec: Any) -> int | None:
    """How many different pages the tensor-parallel ranks can have, if that is known."""
    if not hasattr(spec, "num_kv_heads"):
        return 1 if spec.tp_replicated else None
    if spec.max_tp_shards or type(spec).__name__ == "MLAAttentionSpec":
        return int(spec.max_tp_shards or 1)
    if spec.num_kv_heads != 1:
        return None
    # A layer does not say how many heads the model has, so every layer must have the same number.
    heads = config.model_config.get_total_num_kv_heads()
    draft = getattr(config.speculative_config, "draft_model_config", None)
    models = [config.model_config, draft] if draft else [config.model_config]
    for model in models:
        counts = [model.get_total_num_kv_heads(), *_stated_heads(model.hf_text_config.to_dict())]
        if any(count != heads for count in counts):
            return None
    return int(heads)


def _stated_heads(value: Any) -> Iterator[Any]:
    """Every number of KV heads that a model's config states, at any depth."""
    if isinstance(value, list):
        for inner in value:
            yield from _stated_heads(inner)
    elif isinstance(value, dict):
        for key, inner in value.items():
            if inner is not None and _KV_HEADS.search(str(key)):
                yield inner
            yield from _stated_heads(inner)


def _rank(config: Any, kind: str) -> int:
    return int(_group(kind).rank_in_group) if _size(config, kind) > 1 else 0


def _size(config: Any, kind: str) -> int:
    parallel = config.parallel_config
    return int(parallel.tensor_parallel_size if kind == "tp" else parallel.pipeline_parallel_size)


def _group(kind: str) -> Any:
    return getattr(vllm.distributed, f"get_{kind}_group")()
