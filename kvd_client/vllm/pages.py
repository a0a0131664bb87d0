"""From one rank's KV tensors to a description of its pages. Nothing here knows of other ranks."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..layout import Layout
from .compat import page_format, spec_of
from .support import refuse

_WHOLE_HEADS = ("NONE", "FP8_PER_TENSOR")  # other modes keep scales apart from their heads
_HEAD_MAJOR = ("LBHNC", "LHBNC", "BLHNC", "BHLNC")
# These vary with the parallel sizes or the placement, but not with a head's bytes.
_NOT_ENCODING = {
    "num_kv_heads",
    "page_size_padded",
    "block_stride_alignment",
    "is_draft",
    "dcp_sharded",
}


class Pages(NamedTuple):
    """The layers of one group that have one kind of page."""

    group: int
    encoding: str  # equal for pages of which a head, or else the whole, has the same meaning
    layers: list[str]
    layout: Layout  # as if this rank were the whole model
    by_head: bool
    spec: Any
    format: str  # the same as `encoding`, in terms that all of vLLM's releases have


def pages_of(cache_config: Any, views: Mapping[str, Any]) -> list[Pages]:
    """Read from the tensors that vLLM really made, and checked against its config.

    Offsets count from the lowest storage. vLLM's extensible cache has a storage for each layer, and
    describes each layer on its own. Those are joined again, so that an entry is the same either way.
    """
    storages = {view.untyped_storage().data_ptr() for view in views.values()}
    result: list[Pages] = []
    for placed in cache_config.kv_cache_tensors:
        pages = _placed_pages(cache_config, placed, views, base=min(storages))
        if len(storages) > 1 and result and (joined := _joined(result[-1], pages)):
            result[-1] = joined
        else:
            result.append(pages)
    return result


def _placed_pages(cache_config: Any, placed: Any, views: Mapping[str, Any], base: int) -> Pages:
    first_layer = placed.layers[0]
    number, group = next(
        each
        for each in enumerate(cache_config.kv_cache_groups)
        if first_layer in each[1].layer_names
    )
    spec = spec_of(group, first_layer)
    view = views[first_layer]
    start = view.untyped_storage().data_ptr() + placed.offset
    for position, name in enumerate(placed.layers):
        if (
            views[name].data_ptr() != start + position * placed.layer_stride
            or views[name].stride() != view.stride()
        ):
            refuse(f"the placement of layer {name}, which differs from vLLM's own KV cache config")
    splits = view.shape[0] // cache_config.num_blocks
    layout_name = cache_config.kv_cache_layout
    heads, head_bytes, head_stride, by_head = _shape(spec, view, splits, layout_name)
    if view.stride(0) * view.element_size() * splits != placed.block_stride:
        refuse(
            f"the placement of layer {first_layer}, which differs from vLLM's own KV cache config"
        )
    layout = Layout(
        layers=len(placed.layers),
        blocks=cache_config.num_blocks,
        heads=heads,
        head_bytes=head_bytes,
        block_tokens=spec.block_size,
        offset=start - base,
        layer_stride=placed.layer_stride,
        block_stride=placed.block_stride,
        head_stride=head_stride,
    )
    described = {
        each.name: getattr(spec, each.name)
        for each in fields(spec)
        if each.name not in _NOT_ENCODING
    }
    order = "by head" if by_head else f"{layout_name} pages of {spec.num_heads} heads"
    encoding = f"{type(spec).__name__} {described} kernel blocks {splits}, {order}"
    neutral = f"{page_format(spec, described)} kernel blocks {splits}, {order}"
    return Pages(number, encoding, placed.layers, layout, by_head, spec, neutral)


def _joined(run: Pages, layer: Pages) -> Pages | None:
    """The run with one more layer, if that is of the same kind and continues its stride."""
    if (run.group, run.spec) != (layer.group, layer.spec) or len(layer.layers) > 1:
        return None
    count = len(run.layers)
    distance = layer.layout.offset - run.layout.offset
    stride = distance if count == 1 else run.layout.layer_stride
    if (
        distance <= 0
        or distance != count * stride
        or run.layout.block_stride != layer.layout.block_stride
    ):
        return None
    layout = replace(run.layout, layers=count + 1, total_layers=count + 1, layer_stride=stride)
    return run._replace(layers=[*run.layers, *layer.layers], layout=layout)


def _shape(spec: Any, view: Any, splits: int, layout_name: str) -> tuple[int, int, int, bool]:
    """Heads, bytes and stride of each, and whether they are the model's own. `view` is [block][head][state][bytes]."""
    heads, head_bytes = view.shape[1], view[0, 0].nbytes
    head_major = heads == 1 or layout_name in _HEAD_MAJOR
    if not (view[0, 0] if head_major else view[0].transpose(0, 1)).is_contiguous():
        refuse(f"the placement of these pages, which differs from the layout {layout_name}")
    if not hasattr(spec, "num_kv_heads"):  # a recurrent state
        return 1, heads * head_bytes, 0, False
    plain = spec.kv_quant_mode.name in _WHOLE_HEADS and spec.num_head_slots is None
    if plain and heads == 1:
        return 1, splits * head_bytes, 0, True
    if head_major and splits == 1 and (plain or spec.page_size_padded is None):
        return heads, head_bytes, view.stride(1) * view.element_size(), plain
    return 1, spec.real_page_size_bytes if plain else spec.page_size_bytes, 0, False
