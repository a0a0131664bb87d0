"""This daemon as its peers see it: what it dials with, and how it says and answers hello."""

from dataclasses import dataclass
from typing import Any

from zmq import Context

from kvd.config.live import LiveSettings
from kvd.metrics.counters import Counters
from kvd.transport.ucx import Ucx
from kvd_client.errors import BadRequest, VersionMismatch

from .messages import NEWEST_VERSION, OLDEST_VERSION, Hello, Welcome
from .secret import Secret


@dataclass(eq=False)
class ThisDaemon:
    boot: int
    settings: LiveSettings
    secrets: list[Secret]  # it listens with the first, and dials with the first and then the last
    zmq: Context[Any]
    ucx: Ucx
    tuning: dict[str, str]  # the UCX settings that must be equal on both sides
    counters: Counters

    def hello(self) -> Hello:
        epoch = self.settings.current.cache_epoch
        return Hello(OLDEST_VERSION, NEWEST_VERSION, self.tuning, epoch, self.boot)

    def welcome(self, hello: Hello) -> Welcome:
        """The caller logs a refusal, so "the peer" in its text is this daemon."""
        settings = self.settings.current
        version = min(hello.newest, NEWEST_VERSION)
        if version < max(hello.oldest, OLDEST_VERSION):
            raise VersionMismatch(
                f"the peer speaks cluster protocol {OLDEST_VERSION} to {NEWEST_VERSION}, "
                f"and this daemon {hello.oldest} to {hello.newest}; upgrade the older one"
            )
        for name, ours in self.tuning.items():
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
        return Welcome(version, self.ucx.worker, settings.require_rdma)
