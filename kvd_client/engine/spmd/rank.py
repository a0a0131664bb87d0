"""One rank's link to its daemon."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ... import wire
from ...cache import Cache
from ...layout import Layout
from ..costs import Costs
from ..identity import Fields, name_of
from ..lookups import Lookups
from ..options import Options
from ..planner import Group, Sizes
from ..request import KeySpace
from .offloads import Offloads
from .place import Place
from .prefetches import Prefetches
from .room import Room


class Pages(NamedTuple):
    """A rank's KV memory, as `Client.attach` takes it."""

    allocations: list[Any]
    layouts: Sequence[Layout]  # of pages, each with one head for the rank's whole shard
    pages_per_block: int
    longest_request_tokens: int

    @property
    def page_tokens(self) -> int:
        return self.layouts[0].block_tokens

    @property
    def block_tokens(self) -> int:
        return self.page_tokens * self.pages_per_block


class Rank:
    def __init__(
        self, pages: Pages, place: Place, room: Room, options: Options, log: logging.Logger
    ) -> None:
        group = Group(pages.block_tokens)
        sizes = Sizes(
            groups=(group,),
            engine_blocks=pages.layouts[0].blocks // pages.pages_per_block,
            longest_request_blocks=group.blocks_in(pages.longest_request_tokens),
        )
        self._pages = pages
        self._place = place
        self._client = options.connect()
        self._attached: Cache | None = None
        costs = Costs(pages.block_tokens, options.min_hit_tokens)
        lookups = Lookups(
            self._client, sizes, costs, options.lookup_timeout, log, readers=place.local_ranks
        )
        self.prefetches = Prefetches(
            self._client, lookups, room, place, sizes, pages.page_tokens, options, log
        )
        self.offloads = Offloads(
            lookups, room, pages.block_tokens, place.turn, options.copy_timeout, log
        )

    @property
    def is_caching(self) -> bool:
        return self.prefetches.cache is not None

    @property
    def can_store(self) -> bool:
        """Unlike `is_caching`, this differs between ranks."""
        cache = self.prefetches.cache
        if cache is None or not self._client.boot or self.prefetches.lookups.silent:
            return False
        return not (cache.attached.done() and cache.attached.exception())

    def cache_as(self, fields: Fields, label: str, version: str, doubt: str | None) -> None:
        """Stores and loads under a new name. `doubt` says why no other engine can have that."""
        former = self._attached
        layouts = [
            replace(layout, first_head=self._place.position, total_heads=len(self._place.shards))
            for layout in self._pages.layouts
        ]
        self._attached = self._client.attach(
            self._pages.allocations,
            layouts,
            name_of(fields),
            label=label,
            identity=fields,
            wait=False,
            replaces=former.namespace.name if former else "",
            pages_per_block=self._pages.pages_per_block,
        )
        if former:
            former.close()
        self.prefetches.cache = self._attached
        self._describe(label, version, doubt)

    def stop_caching(self, label: str, version: str, reason: str) -> None:
        """Loads under way fail. Stores go on, since their pages have not changed."""
        self.prefetches.cache = None
        self._describe(label, version, reason)

    def key_space(self, salt: bytes, tenant: str | None) -> KeySpace:
        assert self._attached
        namespace = self._attached.namespace.salted(salt + self._place.salt)
        return KeySpace((namespace,), tenant=wire.tenant_of(tenant))

    def store(
        self, key_space: KeySpace, keys: Sequence[bytes], page_ids: Sequence[int], new_blocks: int
    ) -> None:
        """Stores a prefix from its start, of which the last `new_blocks` have just been made."""
        assert self.prefetches.cache
        self.offloads.start(self.prefetches.cache, key_space, keys, page_ids, new_blocks)

    def close(self) -> None:
        self.offloads.clear()
        self._client.close()

    def _describe(self, label: str, version: str, refusal: str | None) -> None:
        if self._place.is_leader:
            name = self._attached.namespace.name if self._attached else ""
            self._client.describe_engine(label, name, version, refusal, reports_loads=True)
