"""A worker's KV cache, attached to the daemon under one namespace."""

from contextlib import ExitStack

from ..client import Cache, Client
from ..layout import Layout
from .namespace import Fields
from .parallel import Share


class Attachments:
    def __init__(
        self,
        client: Client,
        memory: object,
        shares: list[Share],
        *,
        name: str,
        label: str,
        fields: Fields,
        replaces: str = "",
    ) -> None:
        self.name = name
        self.loaders: dict[int, Cache] = {}  # by group; a pipeline stage may have no layers of one
        self.storers: dict[int, Cache] = {}

        def attach(layouts: list[Layout], group: int) -> Cache:
            return client.attach(
                memory,
                layouts,
                name,
                group=group,
                label=label,
                identity=fields,
                wait=False,
                replaces=replaces,
            )

        with ExitStack() as undo:
            undo.callback(self.close)
            for group, share in enumerate(shares):
                if any(layout.layers for layout in share.loads):
                    self.loaders[group] = attach(share.loads, group)
                if any(layout.layers for layout in share.stores):
                    is_same = share.stores == share.loads
                    self.storers[group] = (
                        self.loaders[group] if is_same else attach(share.stores, group)
                    )
            undo.pop_all()

    @property
    def caches(self) -> set[Cache]:
        return {*self.loaders.values(), *self.storers.values()}

    def close(self) -> None:
        for cache in self.caches:
            cache.close()
