"""The blocks of one namespace that can be loaded, and what each listener has been told of them. No I/O.

Invariants:
- A block is loadable if some tier has it and, in a chained group, its parent is loadable.
- A feed names a block only after its parent.
- In a feed, the stores and removals of one block and medium take turns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from operator import or_

from kvd_client.events import MEDIA, BlockRemoved, BlockStored, Change
from kvd_client.layout import Namespace

from . import notes

Key = tuple[int, bytes]
"""Cache group and hash: all that an event can say. Several salts with one key count as one block."""

_MOST_TOKENS = 1 << 16  # a batch


@dataclass(slots=True)
class _Block:
    namespace: Namespace
    media: int  # a bit for each of MEDIA
    note: bytes
    parent: Key | None  # that it needs
    loadable: bool = False
    salts: dict[Namespace, int] | None = None  # the media of each, if there are several


class Forest:
    def __init__(self, scope: bytes) -> None:
        self.scope = scope
        self.blocks: dict[Key, _Block] = {}
        self.children: dict[Key, set[Key]] = {}
        self.feeds: list[Feed] = []

    def set(self, namespace: Namespace, block_hash: bytes, media: int, data: bytes | None) -> None:
        key = namespace.group, block_hash
        block = self.blocks.get(key)
        if block and (block.salts or block.namespace != namespace):
            if media and not self._is_ours(notes.decode(data)):
                return
            salts = (block.salts or {block.namespace: block.media}) | {namespace: media}
            block.salts = {salted: its for salted, its in salts.items() if its}
            block.media = media = reduce(or_, salts.values())
        elif block and block.media != media:
            block.media = media
        elif not block and media and data and self._is_ours(note := notes.decode(data)) and note:
            parent = (namespace.group, note.parent) if note.chained and note.parent else None
            block = self.blocks[key] = _Block(namespace, media, data, parent)
            if parent:
                self.children.setdefault(parent, set()).add(key)
        else:
            return
        self._spread(key)
        if not media:
            del self.blocks[key]
            if block.parent:
                self.children[block.parent].remove(key)
                if not self.children[block.parent]:
                    del self.children[block.parent]

    def media_of(self, key: Key) -> int:
        block = self.blocks.get(key)
        return block.media if block and block.loadable else 0

    def _is_ours(self, note: notes.Note | None) -> bool:
        return note is not None and note.about.scope == self.scope

    def _spread(self, changed: Key) -> None:
        stack = [changed]
        while stack:
            block = self.blocks[key := stack.pop()]
            before, block.loadable = (
                block.loadable,
                bool(block.media and (not block.parent or self.media_of(block.parent))),
            )
            if before != block.loadable:
                stack += self.children.get(key, ())
            for feed in self.feeds:
                feed.mark(key)


class Feed:
    """It keeps keys and not events, so a listener that never asks costs no more than the blocks it was told of."""

    def __init__(self, forest: Forest, wake: Callable[[], None]) -> None:
        self.stale: dict[Key, None] = dict.fromkeys(
            key for key, block in forest.blocks.items() if block.loadable
        )
        self._forest = forest
        self._wake = wake
        self._told: dict[Key, int] = {}
        forest.feeds.append(self)

    def mark(self, key: Key) -> None:
        if self._forest.media_of(key) == self._told.get(key, 0):
            self.stale.pop(key, None)
        else:
            self.stale[key] = None
            self._wake()

    def take(self, most: int) -> list[Change]:
        batch, stack = _Batch(), list(islice(self.stale, most))[::-1]
        waiting = set()  # a client can name parents that form a ring
        while stack and batch.blocks < most and batch.tokens < _MOST_TOKENS:
            if (key := stack[-1]) not in self.stale:
                stack.pop()
            elif key not in waiting and (first := self._must_go_first(key)):
                waiting.add(key)
                stack += first
            else:
                self._tell(stack.pop(), batch)
        return batch.events

    def _must_go_first(self, key: Key) -> list[Key]:
        if not self._forest.media_of(key):
            return [child for child in self._forest.children.get(key, ()) if child in self._told]
        parent = self._forest.blocks[key].parent
        return [parent] if parent and parent not in self._told else []

    def _tell(self, key: Key, batch: "_Batch") -> None:
        del self.stale[key]
        told, media = self._told.pop(key, 0), self._forest.media_of(key)
        if media:
            self._told[key] = media
        for bit, medium in enumerate(
            MEDIA
        ):  # stores first, so that a block that changes its tier is never gone
            if (media & ~told) >> bit & 1:
                batch.store(key, medium, self._forest.blocks[key].note)
        for bit, medium in enumerate(MEDIA):
            if (told & ~media) >> bit & 1:
                batch.remove(key, medium)


class _Batch:
    """Joins a block to the event of its parent, and a removal to the one before it."""

    def __init__(self) -> None:
        self.events: list[Change] = []
        self.blocks = self.tokens = 0
        self._open: dict[tuple[int, str], BlockStored] = {}

    def store(self, key: Key, medium: str, data: bytes) -> None:
        (group, block_hash), note = key, notes.decode(data)
        assert note
        event = self._open.get((group, medium))
        if not event or (event.block_hashes[-1], event.block_size) != (
            note.parent,
            len(note.tokens),
        ):
            about = note.about
            event = self._open[group, medium] = BlockStored(
                *([], note.parent, [], len(note.tokens), None, medium, about.lora_name, None),
                *(group, about.kind, about.sliding_window),
            )
            self.events.append(event)
        if note.extra_keys is not None and event.extra_keys is None:
            event.extra_keys = [None] * len(event.block_hashes)
        if event.extra_keys is not None:
            event.extra_keys.append(note.extra_keys)
        event.block_hashes.append(block_hash)
        event.token_ids += note.tokens
        self.blocks, self.tokens = self.blocks + 1, self.tokens + len(note.tokens)

    def remove(self, key: Key, medium: str) -> None:
        (group, block_hash), last = key, self.events[-1] if self.events else None
        if not (
            isinstance(last, BlockRemoved) and (last.group_idx, last.medium) == (group, medium)
        ):
            self.events.append(last := BlockRemoved([], medium, group))
        last.block_hashes.append(block_hash)
        self.blocks += 1
