"""The directory's data in Valkey or Redis. Each operation is one script, so one round trip, on the server's clock."""

from collections.abc import Awaitable
from typing import Any, cast
from urllib.parse import urlsplit

from ..errors import StartError
from ..settings import Settings

HINT_SECONDS = 3600
_MEMBERS, _VERSION = "kvd:members", "kvd:version"
_CONNECTIONS = 8

# Each daemon counts its writes in the last key. That shows it a server which has come back with old data, or none.
_COUNTED = """
local counter = table.remove(KEYS)
local count = redis.call('INCR', counter)
redis.call('EXPIRE', counter, 3600)
return {count, (function() %s end)()}
"""
# ARGV: the record; seconds that it lasts, 0 to leave; the version already seen.
_BEAT = """
local time = redis.call('TIME')
local now, changes = time[1] + time[2] / 1e6, 0
if ARGV[2] == '0' then
    changes = redis.call('ZREM', KEYS[1], ARGV[1])
else
    changes = redis.call('ZADD', KEYS[1], now + ARGV[2], ARGV[1])
end
changes = changes + redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
local version = redis.call('GET', KEYS[2])
if changes > 0 or not version then
    version = time[1] .. '.' .. time[2]
    redis.call('SET', KEYS[2], version)
end
return {version, version ~= ARGV[3] and redis.call('ZRANGE', KEYS[1], 0, -1)}
"""
# ARGV: the boot id; how many of the keys are held; seconds that a hint lasts. A key keeps its 16 latest holders.
_WRITE = """
local now = redis.call('TIME')[1]
for number, key in ipairs(KEYS) do
    if number > tonumber(ARGV[2]) then
        redis.call('ZREM', key, ARGV[1])
    else
        redis.call('ZADD', key, now, ARGV[1])
        redis.call('ZREMRANGEBYRANK', key, 0, -17)
        redis.call('EXPIRE', key, ARGV[3])
    end
end
return 0
"""
_READ = """
local found, seen, count = {}, {}, 0
for number = 2, #KEYS do
    local new = {}
    for _, holder in ipairs(redis.call('ZRANGE', KEYS[number], 0, -1)) do
        if not seen[holder] then
            seen[holder], new[#new + 1], count = true, holder, count + 1
        end
    end
    if #new > 0 then found[#found + 1] = new end
    if count >= 16 then break end
end
return {redis.call('GET', KEYS[1]), found}
"""


class Store:
    """Its operations raise OSError, with a message that is fit for the log."""

    def __init__(self, settings: Settings, url: str, boot: int) -> None:
        try:
            import valkey.asyncio as valkey
        except ImportError:
            raise StartError(
                "--directory needs the Valkey client; install kvd with its `valkey` extra"
            ) from None
        parts = urlsplit(url)
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._error = valkey.ValkeyError
        self._boot = boot
        self._count = 0  # of writes; 0 after a failure
        options: dict[str, Any] = (
            {"ssl_check_hostname": True} if parts.scheme in ("rediss", "valkeys") else {}
        )
        if path := settings.directory_password_file:
            try:
                options["password"] = path.read_text("utf-8-sig").strip("\r\n")
            except (OSError, UnicodeError) as error:
                raise StartError(
                    f"cannot read --directory-password-file ({error}); give a text file"
                ) from None
        patience = settings.peer_timeout
        try:
            pool = valkey.BlockingConnectionPool.from_url(
                url,
                max_connections=_CONNECTIONS,
                timeout=patience,
                socket_timeout=patience,
                **options,
            )
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError, valkey.ValkeyError) as error:
            raise StartError(
                f"--directory has a bad option ({error}); write redis://HOST:PORT/DB"
            ) from None
        self._client = valkey.Valkey.from_pool(pool)

    async def beat(
        self, record: bytes, seconds: float, seen: bytes
    ) -> tuple[bytes, list[bytes] | None]:
        """Lists the record for `seconds`. Returns the list's version, and the list unless that was `seen`."""
        version, records = await self._count_and_run(
            _BEAT, [_MEMBERS, _VERSION], record, seconds, seen
        )
        return version, records

    async def write(self, held: list[bytes], gone: list[bytes]) -> None:
        await self._count_and_run(_WRITE, held + gone, self._boot, len(held), HINT_SECONDS)

    async def read(self, keys: list[bytes]) -> tuple[bytes | None, list[list[bytes]]]:
        """The list's version, and the holders' boot ids, grouped by the first of the keys that they hold."""
        version, holders = await self._run(_READ, [_VERSION, *keys])
        return version, holders

    async def close(self) -> None:
        await self._client.aclose()

    async def _count_and_run(self, script: str, keys: list[Any], *arguments: Any) -> Any:
        before, self._count = self._count, 0
        count, result = await self._run(
            _COUNTED % script, [*keys, f"kvd:writes:{self._boot}"], *arguments
        )
        if before and count != before + 1:
            raise OSError("it has lost what this daemon wrote")
        self._count = count
        return result

    async def _run(self, script: str, keys: list[Any], *arguments: Any) -> Any:
        try:
            return await cast(
                Awaitable[Any], self._client.eval(script, len(keys), *keys, *arguments)
            )
        except (
            self._error,
            RuntimeError,
        ) as error:  # uvloop's, on a connection that was reset while idle
            raise OSError(str(error) or type(error).__name__) from None
