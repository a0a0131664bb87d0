"""Models and adapters in the Hugging Face hub's cache."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache


def directory_of(
    name: str, revision: Any = None, cache_dir: str | None = None, file: str = "config.json"
) -> Path:
    """The directory of a local path or a repository. It need not exist, and no server is asked."""
    local = Path(name).expanduser()
    if local.exists() or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        return local
    commit = getattr(revision, "resolved", None)
    if commit:
        repository = "models--" + name.replace("/", "--")
        return Path(cache_dir or constants.HF_HUB_CACHE, repository, "snapshots", str(commit))
    # With --download-dir the weights are there, but the config may be in the default cache.
    for cache in (cache_dir, None):
        cached = try_to_load_from_cache(name, file, cache, revision)
        if isinstance(cached, str):
            snapshot = Path(cached).parent
            return Path(cache_dir, *snapshot.parts[-3:]) if cache_dir else snapshot
    return local


def commit_of(directory: Path) -> str | None:
    if directory.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", directory.name):
        return directory.name
    return None


def is_as_downloaded(path: Path) -> bool:
    """The hub's client writes a blob and then links to it, so an edit makes the blob the newer."""
    try:
        return (
            path.readlink().parent.name == "blobs"
            and path.stat().st_mtime_ns <= path.lstat().st_mtime_ns
        )
    except OSError:
        return False
