"""A worker's view of its LoRA adapters.

vLLM's hashes cover an adapter's name and path, but not its content, so kvd adds that as a salt.

A worker reads an adapter when it is added, when it is first used, after it was evicted, and with
`load_inplace` in every step. So an adapter's salt is taken from its files around each such read.
For an adapter that is not in memory, it is that of the files that the next read would find.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..engine import files
from ..engine.log import Throttled
from . import hub, settings, weights
from .compat import engine
from .log import log
from .metadata import AdapterKey, Salt, adapter_key

_CONFIG = "adapter_config.json"


class _Stamp(NamedTuple):
    """What shows that a file has changed."""

    name: str
    inode: int
    size: int
    changed_ns: int


class _OnDisk(NamedTuple):
    stamps: list[_Stamp]
    salt: Salt


class LoadedAdapters:
    def __init__(self, config: Any, worker: Any) -> None:
        lora = config.lora_config
        self._settings = repr(
            [getattr(lora, name, None) for name in ("lora_dtype", "target_modules")]
        )
        unusual = settings.changed(config, settings.OF_ADAPTERS)
        if unusual:
            self._settings += repr(unusual)
        self._on_disk: dict[str, _OnDisk] = {}
        self._in_memory: dict[int, Salt] = {}
        self._told: dict[AdapterKey, Salt] = {}
        self._changes: list[tuple[AdapterKey, Salt]] = []
        self._throttled = Throttled(log)
        self._store = engine.AdapterStore(worker if lora else None, self._read)

    def tell(self, lora_request: Any) -> None:
        self._tell(adapter_key(lora_request), self._salt(lora_request))

    def confirm(self, lora_request: Any, salt: bytes, *, has_computed: bool) -> bool:
        """Whether the scheduler's salt is right. If not, it is told."""
        actual = self._salt(lora_request, has_computed=has_computed)
        if actual != salt:
            self._tell(adapter_key(lora_request), actual)
        return actual == salt

    def take_changes(self) -> list[tuple[AdapterKey, Salt]]:
        """The salts that the scheduler has yet to hear of."""
        changes = self._changes
        self._changes = []
        return changes

    def _tell(self, key: AdapterKey, salt: Salt) -> None:
        self._told[key] = salt
        self._changes.append((key, salt))

    def _salt(self, lora_request: Any, *, has_computed: bool = False) -> Salt:
        number = lora_request.lora_int_id
        will_stay = self._store.holds(number) and not lora_request.load_inplace
        if will_stay or (has_computed and number in self._in_memory):
            return self._in_memory.get(number)
        return self._salt_of_files(lora_request)

    def _read(self, lora_request: Any, read: Callable[[], Any]) -> Any:
        before = _stamps(_directory(lora_request))
        adapter = read()
        salt = (
            self._salt_of_files(lora_request) if engine.is_read_from_files(lora_request) else None
        )
        # An adapter from the hub has no files until that read has fetched them.
        is_fetched = not before and hub.commit_of(_directory(lora_request))
        if before != _stamps(_directory(lora_request)) and not is_fetched:
            self._throttled.warning(
                "kvd does not cache the adapter %r: it changed as it was read",
                lora_request.lora_name,
            )
            salt = None
        self._in_memory[lora_request.lora_int_id] = salt
        key = adapter_key(lora_request)
        if key not in self._told or self._told[key] != salt:
            self._tell(key, salt)
        return adapter

    def _salt_of_files(self, lora_request: Any) -> Salt:
        directory = _directory(lora_request)
        stamps = _stamps(directory)
        known = self._on_disk.get(lora_request.lora_path)
        if not known or known.stamps != stamps:
            known = _OnDisk(stamps, self._digest(lora_request, directory))
            self._on_disk[lora_request.lora_path] = known
        if known.salt and lora_request.is_3d_lora_weight:
            return known.salt + b"3d"
        return known.salt

    def _digest(self, lora_request: Any, directory: Path) -> Salt:
        try:
            tensors = weights.digest_files(directory)
            if not tensors:
                raise ValueError(f"there are no weights in {directory}")
            return hashlib.sha256(
                f"{tensors} {self._settings}".encode() + (directory / _CONFIG).read_bytes()
            ).digest()
        except weights.UNREADABLE as error:
            self._throttled.warning(
                "kvd does not cache the adapter %r: %s", lora_request.lora_name, error
            )
            return None


def _directory(lora_request: Any) -> Path:
    return hub.directory_of(lora_request.lora_path, file=_CONFIG)


def _stamps(directory: Path) -> list[_Stamp]:
    try:
        found = {path.name: path.stat() for path in files.visible(directory, "adapter_*")}
    except OSError:
        return []
    return [
        _Stamp(name, status.st_ino, status.st_size, status.st_ctime_ns)
        for name, status in found.items()
    ]
