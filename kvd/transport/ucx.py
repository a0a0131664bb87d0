"""This daemon's use of UCX: one context with two workers, each on a thread of its own.

`links` makes an endpoint to each peer, and reads from it. `server` is what peers read from.

They are apart because UCX joins the endpoints that two workers make to each other into one
connection. If one side then closes, the other goes on using a dead connection, and the two count
their later endpoints differently. With two workers, a connection belongs to the reader alone.
A daemon of release 0.1 has one worker, and so talks to `links` in both directions.
"""

from kvd.config.errors import StartError

from . import ucp
from .libucx import UcxError
from .links import Links
from .memory import Memory
from .server import Server
from .tuning import Tuning


class Ucx:
    def __init__(self, tuning: Tuning, timeout: float, *, require_rdma: bool) -> None:
        self.tuning = tuning
        self._timeout = timeout
        try:
            self._context = ucp.Context(has_rdma=bool(tuning.rdma_ports))
            self.server = Server(self._context)
            self.links = Links(self._context, timeout, require_rdma=require_rdma)
        except UcxError as error:
            raise StartError(
                f"UCX did not start ({error}); check UCX_NET_DEVICES and UCX_TLS"
            ) from None
        self.threads = (self.server, self.links)
        for thread in self.threads:
            thread.start()

    def register(self, memory: Memory) -> None:
        """See `Memory.register`."""
        memory.register(self._context)

    def stop(self) -> None:
        for thread in self.threads:
            thread.stop(self._timeout)
