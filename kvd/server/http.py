"""Read-only HTTP. It runs on the event loop, so /healthz fails when the loop is stuck."""

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from ..errors import StartError
from ..units import Address


class Http:
    def __init__(self) -> None:
        self.address: Address | None = None
        self.metrics: CollectorRegistry | None = None  # set exactly while the daemon serves
        self.ready = False
        application = web.Application()
        for path, handler in {
            "/healthz": self._healthz,
            "/readyz": self._readyz,
            "/metrics": self._metrics,
        }.items():
            application.router.add_get(path, handler)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)

    async def listen(self, address: Address) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, *address).start()
        except (OSError, UnicodeError) as error:
            raise StartError(
                f"cannot serve HTTP on {address} ({error}); give --http a free port of this machine, or `off`"
            ) from None
        self.address = Address(*self._runner.addresses[0][:2])

    async def close(self) -> None:
        if self._runner.server:
            await self._runner.cleanup()

    async def _healthz(self, _request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _request: web.Request) -> web.Response:
        return web.Response(text="ready\n") if self.ready else _not_ready()

    async def _metrics(self, request: web.Request) -> web.Response:
        if not self.metrics:
            return _not_ready()
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self.metrics), headers={"Content-Type": content_type})


def _not_ready() -> web.Response:
    return web.Response(status=503, text="starting or stopping\n")
