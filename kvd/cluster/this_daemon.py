"""This daemon as its peers see it: what it dials with, and how it says and answers hello."""

from dataclasses import dataclass
from typing import Any

from zmq import Context

from kvd.config.live import LiveSettings
from kvd.metrics.counters import Counters
from kvd.transport.ucx import Ucx
from kvd_client.errors import BadRequest, VersionMismatch

from .messages import NEWEST_VERSION, OLDEST_VERSION, READS_VERSION, Hello, Welcome
from .secret import Secret
from .transfers.encryption import HolderShares, new_key_share

ENCRYPT_FIX = "upgrade every node, and set encrypt alike on all"


@dataclass(eq=False)
class ThisDaemon:
    boot: int
    settings: LiveSettings
    secrets: list[Secret]  # it listens with the first, and dials with the first and then the last
    zmq: Context[Any]
    ucx: Ucx
    key_shares: HolderShares
    counters: Counters

    def hello(self) -> Hello:
        settings = self.settings.current
        return Hello(
            oldest=OLDEST_VERSION,
            newest=NEWEST_VERSION,
            tuning=self.ucx.tuning.shared,
            cache_epoch=settings.cache_epoch,
            boot=self.boot,
            key_share=new_key_share() if settings.encrypt else b"",
        )

    def welcome(self, hello: Hello) -> Welcome:
        """The caller logs a refusal, so "the peer" in its text is this daemon."""
        settings = self.settings.current
        version = min(hello.newest, NEWEST_VERSION)
        if version < max(hello.oldest, OLDEST_VERSION):
            raise VersionMismatch(
                f"the peer speaks cluster protocol {OLDEST_VERSION} to {NEWEST_VERSION}, "
                f"and this daemon {hello.oldest} to {hello.newest}; upgrade the older one"
            )
        for name, ours in self.ucx.tuning.shared.items():
            theirs = hello.tuning.get(name)
            if theirs != ours:
                raise BadRequest(
                    f"{name} is {ours} on the peer and {theirs} here; set it alike on every node"
                )
        if hello.cache_epoch != settings.cache_epoch:
            raise BadRequest(
                f"cache_epoch is {settings.cache_epoch!r} on the peer and "
                f"{hello.cache_epoch!r} here, so they share nothing"
            )
        if bool(hello.key_share) != settings.encrypt:
            which = "the peer" if settings.encrypt else "this daemon"
            raise BadRequest(f"only {which} encrypts blocks; {ENCRYPT_FIX}")
        worker = self.ucx.server if version >= READS_VERSION else self.ucx.links
        key_share = self.key_shares.for_caller(hello.key_share) if settings.encrypt else b""
        return Welcome(version, worker.address, settings.require_rdma, key_share)
