"""The shape of an entry, and where a rank keeps its share of it."""

from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Meta, Struct, structs

from .errors import BadRequest

MAX_SEGMENTS = 16
MAX_CELLS = 1 << 16  # layers x heads in one segment
MAX_BLOCK_TOKENS = 1 << 20
_MAX_BYTES = 1 << 46
_REQUIRED = ("layers", "blocks", "heads", "head_bytes", "block_tokens")

_Count = Annotated[int, Meta(ge=1, le=MAX_CELLS)]


class Layout(Struct, frozen=True):
    """Head `h` of layer `l` of block `b` is the `head_bytes` bytes at
    `offset + l * layer_stride + b * block_stride + h * head_stride`.

    Strides left at 0 give the dense order [layer][block][head][bytes]. A rank that has only some
    of the model's layers or heads says which with `first_*` and `total_*`. With
    `total_layers` given, it may have no layers.
    """

    layers: int
    blocks: int
    heads: int
    head_bytes: int
    block_tokens: int
    offset: int = 0
    layer_stride: int = 0
    block_stride: int = 0
    head_stride: int = 0
    first_layer: int = 0
    total_layers: int = 0
    first_head: int = 0
    total_heads: int = 0

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            may_be_zero = name not in _REQUIRED or (name == "layers" and self.total_layers)
            least = 0 if may_be_zero else 1
            if type(value) is not int or not least <= value <= _MAX_BYTES:
                raise BadRequest(
                    f"Layout: {name} must be an int from {least} to 2**46, not {value!r}"
                )
        self._default("head_stride", self.head_bytes)
        self._default("block_stride", self.heads * self.head_stride)
        self._default("layer_stride", self.blocks * self.block_stride)
        self._default("total_layers", self.layers)
        self._default("total_heads", self.heads)
        self._check_share()
        self._check_strides()

    @property
    def nbytes(self) -> int:
        """The least size of memory that holds this layout."""
        last_page = sum(stride * (count - 1) for stride, count, _ in self._axes())
        return self.offset + last_page + self.head_bytes if self.layers else 0

    @property
    def layer_bytes(self) -> int:
        """The least size of memory that holds the first layer."""
        return self.nbytes - max(0, self.layers - 1) * self.layer_stride

    def _axes(self) -> list[tuple[int, int, str]]:
        return [
            (self.head_stride, self.heads, "head_stride"),
            (self.block_stride, self.blocks, "block_stride"),
            (self.layer_stride, self.layers, "layer_stride"),
        ]

    def _default(self, name: str, value: int) -> None:
        structs.force_setattr(self, name, getattr(self, name) or value)

    def _check_share(self) -> None:
        if self.first_layer + self.layers > self.total_layers:
            raise BadRequest(
                f"Layout: first_layer + layers exceeds total_layers ({self.total_layers})"
            )
        if self.first_head + self.heads > self.total_heads:
            raise BadRequest(f"Layout: first_head + heads exceeds total_heads ({self.total_heads})")
        if self.total_layers * self.total_heads > MAX_CELLS:
            raise BadRequest(f"Layout: total_layers x total_heads must be at most {MAX_CELLS}")
        if self.block_tokens > MAX_BLOCK_TOKENS:
            raise BadRequest(f"Layout: block_tokens must be at most {MAX_BLOCK_TOKENS}")

    def _check_strides(self) -> None:
        extent = self.head_bytes
        for stride, count, name in sorted(self._axes()):
            if count > 1 and stride < extent:
                raise BadRequest(
                    f"Layout: with {name}={stride} pages overlap; it must be at least {extent}"
                )
            extent += stride * (count - 1)


class Segment(Struct, frozen=True):
    """A part of an entry, kept as [layer][head][bytes] for the whole model."""

    layers: _Count
    heads: _Count
    head_bytes: Annotated[int, Meta(ge=1, le=_MAX_BYTES)]

    def __post_init__(self) -> None:
        if self.cells > MAX_CELLS:
            raise BadRequest(f"Segment: layers x heads must be at most {MAX_CELLS}")

    @property
    def cells(self) -> int:
        return self.layers * self.heads


class Namespace(Struct, frozen=True):
    """A key is a namespace and a block's hash. Entries are shared only if every field is equal."""

    name: Annotated[str, Meta(min_length=1, max_length=1024)]
    segments: Annotated[tuple[Segment, ...], Meta(min_length=1, max_length=MAX_SEGMENTS)]
    block_tokens: Annotated[int, Meta(ge=1, le=MAX_BLOCK_TOKENS)]
    salt: Annotated[bytes, Meta(max_length=256)] = b""
    group: Annotated[int, Meta(ge=0, le=MAX_CELLS)] = 0

    @classmethod
    def of(
        cls, name: str, layout: Layout | Sequence[Layout], group: int = 0, pages_per_block: int = 1
    ) -> Self:
        """The namespace that `Client.attach` uses. Each layout stands for one segment."""
        layouts = as_blocks(as_segments(layout), pages_per_block)
        segments = tuple(
            Segment(part.total_layers, part.total_heads, part.head_bytes) for part in layouts
        )
        return cls(name, segments, layouts[0].block_tokens, group=group)

    def salted(self, salt: bytes) -> Self:
        return self if salt == self.salt else structs.replace(self, salt=salt)

    @property
    def entry_bytes(self) -> int:
        return sum(segment.cells * segment.head_bytes for segment in self.segments)


def as_segments(layout: Layout | Sequence[Layout]) -> tuple[Layout, ...]:
    layouts = (layout,) if isinstance(layout, Layout) else tuple(layout)
    if len({(part.blocks, part.block_tokens) for part in layouts}) != 1:
        raise BadRequest("give one Layout, or several with the same blocks and block_tokens")
    return layouts


def as_blocks(layouts: tuple[Layout, ...], pages_per_block: int) -> tuple[Layout, ...]:
    """Turns layouts of pages into those of one block, as it would be if its pages were adjacent."""
    if pages_per_block == 1:
        return layouts
    if type(pages_per_block) is not int or pages_per_block < 1:
        raise BadRequest(f"pages_per_block must be a positive int, not {pages_per_block!r}")
    if any(part.heads > 1 or part.block_stride != part.head_bytes for part in layouts):
        raise BadRequest(
            "with pages_per_block, a Layout must have heads=1 and no gaps between its pages"
        )
    return tuple(
        structs.replace(
            part,
            blocks=1,
            head_bytes=part.head_bytes * pages_per_block,
            block_tokens=part.block_tokens * pages_per_block,
            head_stride=part.head_bytes * pages_per_block,
            block_stride=part.head_bytes * pages_per_block,
            layer_stride=part.head_bytes * pages_per_block,
        )
        for part in layouts
    )


def check_layer_sizes(layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
    """Checks a list of allocations, which has one for each layer of each layout."""
    layers = sum(part.layers for part in layouts)
    if len(sizes) != layers:
        raise BadRequest(
            f"the layouts have {layers} layers, but the list has {len(sizes)} allocations; "
            "give one for each layer"
        )
    needs = [part.layer_bytes for part in layouts for _ in range(part.layers)]
    for number, (needed, size) in enumerate(zip(needs, sizes, strict=True)):
        if needed > size:
            raise BadRequest(f"allocation {number} has {size} bytes, but its layer needs {needed}")
