"""Reads and writes the directory's data in Valkey or Redis.

Each operation is one Lua script, so it is atomic, takes one round trip, and uses only the server's
clock. The server holds these keys:

- `kvd:members` is a sorted set of the members' records, scored by the time at which they expire.
- `kvd:version` changes whenever a member joins or leaves, so an unchanged list is not sent again.
- A hint's key (see `hints`) is a sorted set of the boot ids of the daemons that hold the block.
- `kvd:writes:BOOT` counts one daemon's writes. If the count is not what the daemon expects, the
  server has come back with old data or none, and the write raises OSError.
"""

from collections.abc import Awaitable
from pathlib import Path
from typing import Any, NamedTuple, cast
from urllib.parse import urlsplit

from kvd.config.errors import StartError
from kvd.config.settings import Settings

HINT_SECONDS = 3600
_MEMBERS_KEY = "kvd:members"
_VERSION_KEY = "kvd:version"
_MAX_CONNECTIONS = 8

# Wraps another script. It increments the write counter, which is the last of the KEYS, and returns
# the new count with the other script's result.
_COUNTED = """
local counter = table.remove(KEYS)
local count = redis.call('INCR', counter)
redis.call('EXPIRE', counter, 3600)
return {count, (function() %s end)()}
"""

# Renews or removes a member's record, and drops the records that have expired.
# KEYS: the members and the version.
# ARGV: the record, its lifetime in seconds (0 removes it), and the version that the caller has.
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

# Adds and removes one daemon's hints. A key keeps only its 16 most recent holders.
# KEYS: the hints to add, followed by the hints to remove.
# ARGV: the daemon's boot id, the number of hints to add, and a hint's lifetime in seconds.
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

# Lists each holder under the first hint that names it, and stops once it has found 16 holders.
# KEYS: the version, followed by the hints to read.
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


class MemberList(NamedTuple):
    version: bytes
    records: list[bytes] | None  # None if the caller already has this version.


class Holders(NamedTuple):
    members_version: bytes | None
    boot_ids: list[list[bytes]]  # Grouped by the first of the keys that each daemon holds.


class ValkeyClient:
    """A client of the directory's server. Its operations raise OSError with a message to log."""

    def __init__(self, settings: Settings, url: str, boot: int) -> None:
        try:
            import valkey.asyncio as valkey
        except ImportError:
            raise StartError(
                "--directory needs the Valkey client; install kvd with its `valkey` extra"
            ) from None
        parts = urlsplit(url)
        host_without_credentials = parts.netloc.rpartition("@")[2]
        self.name = f"{parts.scheme}://{host_without_credentials}{parts.path}"
        self._valkey_error = valkey.ValkeyError
        self._boot = boot
        self._write_count = 0  # 0 means that it is unknown, as at the start and after a failure.

        options: dict[str, Any] = {}
        if parts.scheme in ("rediss", "valkeys"):
            options["ssl_check_hostname"] = True
        if settings.directory_password_file:
            options["password"] = _read_password(settings.directory_password_file)
        try:
            pool = valkey.BlockingConnectionPool.from_url(
                url,
                max_connections=_MAX_CONNECTIONS,
                timeout=settings.peer_timeout,
                socket_timeout=settings.peer_timeout,
                **options,
            )
            # This does not connect. It makes a bad option in the URL fail now.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError, valkey.ValkeyError) as error:
            raise StartError(
                f"--directory has a bad option ({error}); write redis://HOST:PORT/DB"
            ) from None
        self._client = valkey.Valkey.from_pool(pool)

    async def beat(self, record: bytes, seconds: float, seen: bytes) -> MemberList:
        """Send a heartbeat that lists `record` for `seconds`, or removes it if that is 0.

        `seen` is the version of the member list that the caller already has.
        """
        keys = [_MEMBERS_KEY, _VERSION_KEY]
        version, records = await self._run_counted(_BEAT, keys, record, seconds, seen)
        return MemberList(version, records)

    async def write(self, held: list[bytes], gone: list[bytes]) -> None:
        """Add this daemon to the hints `held`, and remove it from the hints `gone`."""
        await self._run_counted(_WRITE, held + gone, self._boot, len(held), HINT_SECONDS)

    async def read(self, keys: list[bytes]) -> Holders:
        """Find the daemons that hold the blocks with these hint keys."""
        version, boot_ids = await self._run(_READ, [_VERSION_KEY, *keys])
        return Holders(version, boot_ids)

    async def close(self) -> None:
        await self._client.aclose()

    async def _run_counted(self, script: str, keys: list[Any], *arguments: Any) -> Any:
        """Run a script that writes, and check that the server still has the earlier writes."""
        previous_count = self._write_count
        self._write_count = 0
        counter_key = f"kvd:writes:{self._boot}"
        count, result = await self._run(_COUNTED % script, [*keys, counter_key], *arguments)
        if previous_count and count != previous_count + 1:
            raise OSError("it has lost what this daemon wrote")
        self._write_count = count
        return result

    async def _run(self, script: str, keys: list[Any], *arguments: Any) -> Any:
        try:
            reply = self._client.eval(script, len(keys), *keys, *arguments)
            return await cast(Awaitable[Any], reply)
        except (self._valkey_error, RuntimeError) as error:
            # uvloop raises RuntimeError on a connection that was reset while it was idle.
            raise OSError(str(error) or type(error).__name__) from None


def _read_password(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip("\r\n")
    except (OSError, UnicodeError) as error:
        raise StartError(
            f"cannot read --directory-password-file ({error}); give a text file"
        ) from None
