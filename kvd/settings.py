"""Each setting is a flag, a KVD_* variable and a TOML key, in that order of priority."""

import argparse
import difflib
import re
import tomllib
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kvd_client.paths import default_run_dir

from .errors import StartError
from .units import Address, parse_address, parse_seconds, parse_size

_SMALLEST_POOL = 4096
_SMALLEST_DISK = 1 << 20
_LOG_LEVELS = ("debug", "info", "warning", "error")


class Endpoint(NamedTuple):
    model: str | None
    address: str
    connects: bool


@dataclass(frozen=True)
class Settings:
    run_dir: Path
    pool_size: int
    pool_file: Path | None
    eviction: str
    disk_dir: Path | None
    disk_size: int | None
    disk_write_rate: int
    disk_timeout: float
    cache_epoch: str
    http: Address | None
    listen: Address | None
    peer: tuple[Address, ...]
    advertise: str | None
    secret_file: Path | None
    peer_refresh: float
    require_rdma: bool
    directory: str | None = field(repr=False)
    directory_password_file: Path | None
    directory_timeout: float
    hint_every: int
    pin_timeout: float
    peer_lookup_timeout: float
    peer_timeout: float
    ticket_timeout: float
    handoff_timeout: float
    grace_time: float
    events: tuple[Endpoint, ...]
    events_replay: tuple[Endpoint, ...]
    events_topic: str | None
    events_snapshot: float | None
    exclude_gpu: tuple[str, ...]
    cuda_copy: str
    fence_timeout: float
    log_level: str
    log_format: str


class _Option(NamedTuple):
    parse: Callable[[str], Any]
    metavar: str
    default: str  # "" for none
    help: str
    repeats: bool = False


def _path(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError("write a path")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("write the home directory in full") from None


def _pool_size(text: str) -> int:
    if (size := parse_size(text)) < _SMALLEST_POOL:
        raise ValueError("that holds no block; write a size with its unit, such as 64GiB")
    return size


def _disk_size(text: str) -> int:
    if (size := parse_size(text)) < _SMALLEST_DISK:
        raise ValueError("that is under 1MiB; write a size with its unit, such as 1TiB")
    return size


def _rate(text: str) -> int:
    if (size := parse_size(text.removesuffix("/s"))) < _SMALLEST_POOL:
        raise ValueError("write a size a second with its unit, such as 100MiB")
    return size


def _epoch(text: str) -> str:
    if not 0 < len(text) <= 256 or not text.isprintable():
        raise ValueError("write 1 to 256 printable characters, such as a number or a date")
    return text


def _http(text: str) -> Address | None:
    return None if text.lower() == "off" else parse_address(text)


def _peer(text: str) -> Address:
    if not (address := parse_address(text)).port:
        raise ValueError("write the port that the peer listens on")
    return address


def _host(text: str) -> str:
    try:
        return parse_address(f"[{text.strip('[]')}]:0" if text.count(":") > 1 else f"{text}:0").host
    except ValueError:
        raise ValueError(
            "write an IP address or a name, with no port: that is the one of `listen`"
        ) from None


def _url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text)
        is_server = (
            parts.scheme in ("redis", "rediss", "valkey", "valkeys")
            and parts.hostname
            and parts.port != 0
        )
        if (is_server and re.fullmatch(r"/?\d*", parts.path)) or (
            parts.scheme == "unix" and parts.path
        ):
            return text
    raise ValueError(
        "write redis://HOST:PORT, or rediss:// for TLS, with any password percent-encoded"
    )


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("write true or false")
    return text.lower() in ("true", "yes", "on", "1")


def _power_of_two(text: str) -> int:
    if text not in (str(1 << power) for power in range(11)):
        raise ValueError("write a power of two, from 1 to 1024")
    return int(text)


def _endpoint(text: str) -> Endpoint:
    if not (match := re.fullmatch(r"(?:([^=]+)=)??(connect\+)?(tcp://\S+:\d+|ipc://\S+)", text)):
        raise ValueError(
            "write tcp://HOST:PORT or ipc://PATH to listen, or connect+tcp://HOST:PORT to call a router"
        )
    return Endpoint(match[1], match[3], bool(match[2]))


def _gpu(text: str) -> str:
    if text.isdecimal():
        return str(int(text))
    try:
        return f"GPU-{uuid.UUID(text.lower().removeprefix('gpu-').removeprefix('mig-'))}"
    except ValueError:
        raise ValueError(
            "write a GPU's index or its whole UUID, as `nvidia-smi -L` shows them"
        ) from None


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"choose one of {', '.join(choices)}")
        return text.lower()

    return parse


OPTIONS = {
    "run_dir": _Option(
        _path, "DIR", "", "directory of the local sockets (default: /run/kvd for root)"
    ),
    "pool_size": _Option(_pool_size, "SIZE", "4GiB", "memory for blocks"),
    "pool_file": _Option(
        _path, "PATH", "", "file on tmpfs or hugetlbfs in which the pool outlives the daemon"
    ),
    "eviction": _Option(_choice("reuse", "lru"), "POLICY", "reuse", "reuse or lru"),
    "disk_dir": _Option(_path, "DIR", "", "directory of the disk tier"),
    "disk_size": _Option(_disk_size, "SIZE", "", "the most that the disk tier's files may take"),
    "disk_write_rate": _Option(
        _rate, "SIZE", "100MiB", "the most to write to the disk a second, over time"
    ),
    "disk_timeout": _Option(
        parse_seconds, "TIME", "5s", "how long reads from the disk may make no progress"
    ),
    "cache_epoch": _Option(
        _epoch, "TEXT", "0", "change it to invalidate every entry, here and from peers"
    ),
    "http": _Option(
        _http, "HOST:PORT", "127.0.0.1:7470", "address of /metrics, /healthz and /readyz, or off"
    ),
    "listen": _Option(parse_address, "HOST:PORT", "", "address at which peers reach this daemon"),
    "peer": _Option(
        _peer, "HOST:PORT", "", "a daemon, or a DNS name of many; may be repeated", repeats=True
    ),
    "advertise": _Option(_host, "HOST", "", "this daemon's own address, if --listen is a wildcard"),
    "secret_file": _Option(_path, "PATH", "", "file with the secret that the cluster shares"),
    "peer_refresh": _Option(
        parse_seconds, "TIME", "5s", "how often names and the directory's members are read"
    ),
    "require_rdma": _Option(_switch, "BOOL", "false", "use no peer that UCX would reach over TCP"),
    "directory": _Option(
        _url, "URL", "", "Valkey or Redis for members and hints: redis://HOST:PORT, or rediss://"
    ),
    "directory_password_file": _Option(_path, "PATH", "", "file with the directory's password"),
    "directory_timeout": _Option(
        parse_seconds, "TIME", "100ms", "how long a lookup waits for the directory"
    ),
    "hint_every": _Option(_power_of_two, "N", "1", "tell the directory of one block in N"),
    "pin_timeout": _Option(
        parse_seconds, "TIME", "30s", "how long a hit stays pinned unless renewed"
    ),
    "peer_lookup_timeout": _Option(
        parse_seconds, "TIME", "250ms", "how long a lookup waits for peers"
    ),
    "peer_timeout": _Option(
        parse_seconds, "TIME", "5s", "how long a transfer may make no progress"
    ),
    "ticket_timeout": _Option(
        parse_seconds, "TIME", "30s", "how long a prefill's blocks wait for their decoder"
    ),
    "handoff_timeout": _Option(
        parse_seconds, "TIME", "5s", "how long a decoder waits for blocks still being stored"
    ),
    "grace_time": _Option(
        parse_seconds, "TIME", "20s", "how long a stop may take to serve tickets and flush the disk"
    ),
    "events": _Option(
        _endpoint,
        "[MODEL=]ENDPOINT",
        "",
        "ZMQ endpoint for KV events, which carry prompts",
        repeats=True,
    ),
    "events_replay": _Option(
        _endpoint, "[MODEL=]ENDPOINT", "", "ZMQ endpoint that replays them", repeats=True
    ),
    "events_topic": _Option(str, "TEXT", "", "their topic, if any; for llm-d, kv@POD@{model}"),
    "events_snapshot": _Option(parse_seconds, "TIME", "", "how often to announce everything anew"),
    "exclude_gpu": _Option(
        _gpu, "GPU", "", "index or UUID of a GPU to keep off; may be repeated", repeats=True
    ),
    "cuda_copy": _Option(
        _choice("auto", "engines", "kernel"), "WAY", "auto", "copy engines, kernel, or auto"
    ),
    "fence_timeout": _Option(
        parse_seconds, "TIME", "60s", "how long a copy waits for the engine's GPU work"
    ),
    "log_level": _Option(_choice(*_LOG_LEVELS), "LEVEL", "info", ", ".join(_LOG_LEVELS)),
    "log_format": _Option(_choice("text", "json"), "FORMAT", "text", "text or json"),
}


def add_flags(parser: argparse.ArgumentParser, names: Iterable[str] = OPTIONS) -> None:
    parser.add_argument("--config", metavar="FILE.toml", help="file of settings")
    for name in names:
        option = OPTIONS[name]
        described = f"{option.help} (default: {option.default})" if option.default else option.help
        many: dict[str, Any] = {"action": "extend", "nargs": "+"} if option.repeats else {}
        if option.parse is _switch:
            many = {"nargs": "?", "const": "true"}
        parser.add_argument(_flag(name), metavar=option.metavar, help=described, **many)


def load(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    sources = _Sources(flags, environment)
    values = {name: sources.value(name) for name in OPTIONS}
    values["run_dir"] = values["run_dir"] or default_run_dir()
    settings = Settings(**values)
    if bool(settings.disk_dir) != bool(settings.disk_size):
        raise StartError(
            "--disk-dir and --disk-size go together, as in --disk-dir /var/cache/kvd --disk-size 1TiB"
        )
    published, replayed = (
        [each.model for each in endpoints]
        for endpoints in (settings.events, settings.events_replay)
    )
    if len(set(published)) < len(published):
        raise StartError(
            "--events has two endpoints for the same models; write MODEL=ENDPOINT for all but one"
        )
    if not set(replayed) <= set(published):
        raise StartError(
            "--events-replay needs --events, with the same MODEL= before it or with none"
        )
    for name in ("peer", "directory", "advertise"):
        if values[name] and not settings.listen:
            raise StartError(
                f"--{name} needs --listen HOST:PORT, this daemon's own address in the cluster"
            )
    if settings.listen and not settings.secret_file:
        raise StartError(
            "--listen needs --secret-file. Make one with `head -c 32 /dev/urandom | base64 > kvd.secret` "
            "and give every node a copy"
        )
    return settings


def run_dir(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Path:
    """For commands that only talk to a daemon, whatever its other settings."""
    return _Sources(flags, environment).value("run_dir") or default_run_dir()


def path(name: str, flags: Mapping[str, Any], environment: Mapping[str, str]) -> Path | None:
    found: Path | None = _Sources(flags, environment).value(name)
    return found


class _Sources:
    def __init__(self, flags: Mapping[str, Any], environment: Mapping[str, str]) -> None:
        self._flags = flags
        self._environment = environment
        config = flags.get("config") or environment.get("KVD_CONFIG")
        self._config = Path(config or ".")
        self._file = _read_config(self._config) if config else {}

    def value(self, name: str) -> Any:
        option, variable, base = OPTIONS[name], f"KVD_{name.upper()}", Path()
        if (raw := self._flags.get(name)) is not None:
            origin = _flag(name)
        elif raw := self._environment.get(variable):
            origin = variable
        elif (raw := self._file.get(name)) is not None:
            origin, base = f"{name} in {self._config}", self._config.parent
        elif raw := option.default:
            origin = "the default"
        else:
            return () if option.repeats else None
        if option.repeats:
            words = (
                " ".join(map(str, raw if isinstance(raw, list) else [raw]))
                .replace(",", " ")
                .split()
            )
            return tuple(dict.fromkeys(_parse(option, word, origin) for word in words))
        value = _parse(option, raw, origin)
        return (base / value).absolute() if isinstance(value, Path) else value


def _parse(option: _Option, raw: object, origin: str) -> Any:
    try:
        if type(raw) not in (str, int, float) and (type(raw), option.parse) != (bool, _switch):
            raise ValueError(f"write one {option.metavar}, in quotes")
        return option.parse(str(raw).strip())
    except ValueError as error:
        shown = "not valid" if option.parse is _url else repr(raw)  # it may have a password
        raise StartError(f"{origin} is {shown}: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise StartError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartError(
            f'{path} is not valid TOML: {error}. Write lines like pool_size = "64GiB"'
        ) from None
    for key, value in values.items():
        if isinstance(value, dict):
            raise StartError(f"{path} has a table [{key}]; write all settings at the top level")
        if key not in OPTIONS:
            nearest = difflib.get_close_matches(key.lower(), OPTIONS, 1)
            hint = (
                f"did you mean {nearest[0]}?"
                if nearest
                else f"the settings are {', '.join(OPTIONS)}"
            )
            raise StartError(f"{path} has the unknown setting {key!r}; {hint}")
    return values


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
