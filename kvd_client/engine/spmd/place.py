"""A rank's place among the ranks of its engine.

A shard is a part of the KV that ranks hold, and ranks with the same shard are replicas. An entry
has the shards of all the ranks that use one daemon, so an engine on two nodes has two kinds.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self


class Seat(NamedTuple):
    """What each rank tells the others."""

    daemon: str  # equal for the ranks that use one daemon
    shard: int


class Place(NamedTuple):
    rank: int
    daemon: int
    daemons: int
    is_leader: bool  # It looks up for all the ranks of its daemon.
    local_ranks: int
    shards: list[int]  # in an entry of its daemon
    position: int  # of its own shard among those
    turn: tuple[int, int]  # its replica rank, and the number of replicas on its daemon

    @property
    def salt(self) -> bytes:
        """Keeps each daemon's part of a block apart from the others', under one name."""
        return hashlib.sha256(repr(self.shards).encode()).digest() if self.daemons > 1 else b""

    @classmethod
    def of(cls, rank: int, seats: Sequence[Seat]) -> Self:
        own = seats[rank]
        daemons = list(dict.fromkeys(seat.daemon for seat in seats))
        neighbours = [number for number, seat in enumerate(seats) if seat.daemon == own.daemon]
        replicas = [number for number in neighbours if seats[number].shard == own.shard]
        shards = sorted({seats[number].shard for number in neighbours})
        return cls(
            rank=rank,
            daemon=daemons.index(own.daemon),
            daemons=len(daemons),
            is_leader=rank == neighbours[0],
            local_ranks=len(neighbours),
            shards=shards,
            position=shards.index(own.shard),
            turn=(replicas.index(rank), len(replicas)),
        )


def shard_by_heads(rank: int, ranks: int, own_heads: int, total_heads: int) -> int:
    """With more ranks than KV heads, neighbouring ranks have the same head."""
    replicas, rest = divmod(ranks, total_heads)
    return rank // replicas if replicas and not rest and own_heads == 1 else rank
