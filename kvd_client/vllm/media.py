"""Describes how images, audio and video become the model's input.

vLLM's hashes cover only the media themselves, so their processing must be part of the namespace.
"""

import hashlib
import importlib.metadata
from pathlib import Path
from typing import Any

from ..engine import files
from . import compat, hub, settings
from .log import log

_PROCESSOR_FILES = ("*process*.json", "*process*.py", "params.json", "tekken.json")


def takes_media(config: Any) -> bool:
    media = config.model_config.multimodal_config
    return bool(media) and not media.language_model_only


def describe(config: Any) -> list[Any]:
    contents = [
        (path.name, hashlib.sha256(path.read_bytes()).hexdigest())
        for path in _editable_files(config)
    ]
    return [
        hub.commit_of(_directories(config)[0]),
        contents,
        settings.changed(config, settings.OF_MEDIA),
    ]


def processor_release() -> str:
    """The processors are Transformers' code."""
    return ".".join(importlib.metadata.version("transformers").split(".")[:2])


class Watch:
    """Decides whether requests with media can be cached.

    vLLM may read a processor's files again for any request, so they must not have changed.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._started_ns = compat.started_ns(config)
        self._files = _editable_files(config) if takes_media(config) else []
        self.refusal: str | None = None
        media = config.model_config.multimodal_config
        if media and not (media.mm_processor_cache_gb or config.cache_config.enable_prefix_caching):
            # vLLM then only numbers a request's images, and every engine uses the same numbers.
            self._refuse("turn prefix caching or --mm-processor-cache-gb on")

    def allows_caching(self) -> bool:
        if self.refusal is None and takes_media(self._config):
            paths = {*self._files, *_editable_files(self._config)}
            changed = files.first_changed(paths, self._started_ns)
            if changed:
                self._refuse(f"{changed} has changed since the engine started; restart it")
        return self.refusal is None

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        log.warning("kvd does not cache requests with images: %s", reason)


def _directories(config: Any) -> list[Path]:
    model = config.model_config
    return [
        hub.directory_of(model.model, model.revision),
        hub.directory_of(model.tokenizer, model.tokenizer_revision),
    ]


def _editable_files(config: Any) -> list[Path]:
    """Without those that a commit stands for, which vLLM may download only when it needs them."""
    paths = [
        path
        for directory in dict.fromkeys(_directories(config))
        for pattern in _PROCESSOR_FILES
        for path in files.visible(directory, pattern)
        if not hub.is_as_downloaded(path) or not hub.commit_of(directory)
    ]
    scales = config.model_config.multimodal_config.mm_encoder_fp8_scale_path
    return [*paths, Path(scales)] if scales else paths
