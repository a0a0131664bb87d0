"""A name for the weights that an engine starts with. A path is none: it is reused for new weights.

The name comes from the files that vLLM's loader reads, so it is the same at any path and any
parallel size. It describes what was loaded only if those files have not changed since the start.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..engine import files, sampling
from ..errors import Unsupported
from . import hub

_WHOLE = (".bin", ".gguf", ".pt", ".pth")
# These differ only in how they read the same tensors.
_PLAIN_FORMATS = {
    "auto",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
}
# These read the model's directory too. Any other format may have a cache or a server of its own.
_OTHER_FILE_FORMATS = {"bitsandbytes", "gguf", "runai_streamer_sharded", "sharded_state"}
# What a malformed file raises.
UNREADABLE = (OSError, ValueError, LookupError, TypeError, MemoryError, OverflowError)

Digester = Callable[[list[Path]], dict[Path, bytes]]


@dataclass(frozen=True)
class Weights:
    name: str
    former_name: str | None  # kvd 0.1's name for them, unless that could stand for others too
    depends_on: list[Path] = field(default_factory=list)  # which must be older than the engine
    doubt: str | None = None  # why the name may not be that of what was loaded


def identify(model: Any, load_config: Any) -> str:
    return describe(model, load_config).name


def describe(model: Any, load_config: Any, digester: Digester = sampling.digest_each) -> Weights:
    load_format = str(load_config.load_format)
    if load_format == "dummy":
        name = f"dummy:{model.seed}"
        return Weights(name, name)
    if model.model_weights:  # a store other than `model`
        raise _unknown(model)
    if load_format not in _PLAIN_FORMATS | _OTHER_FILE_FORMATS:
        doubt = f"kvd cannot tell which weights --load-format {load_format} reads; set weights_id"
        return Weights("", None, doubt=doubt)
    source = hub.directory_of(model.model, model.revision, load_config.download_dir)
    commit = hub.commit_of(source)
    present = _weight_files(source)
    loaded = _loaded_files(source, load_format) or present
    kind = _kind(load_config)

    # One directory can hold the weights in several forms, which need not agree.
    is_mistral = any(map(_is_consolidated, present))
    if commit and all(map(hub.is_as_downloaded, loaded)):
        if load_format == "pt":
            form = "pt"
        elif is_mistral and not any(map(_is_consolidated, loaded)):
            form = "hf"
        else:
            form = kind
        return Weights(f"{form}:{commit}", f"{load_format}:{commit}", _moving_refs(model, source))
    if not loaded:
        raise _unknown(model)

    # kvd 0.1 digested all the files that were present, which did not always say what was loaded.
    is_consolidated = _is_consolidated(loaded[0])
    of_same_form = [path for path in present if _is_consolidated(path) == is_consolidated]
    has_no_options = load_format in _PLAIN_FORMATS or kind == load_format
    had_name = loaded == of_same_form and not commit and has_no_options
    digests = digester(present if had_name else loaded)
    name = f"{kind}:{sampling.combine(digests[path] for path in loaded)}"
    former_name = None
    if had_name:
        former_name = f"{load_format}:{sampling.combine(digests[path] for path in present)}"
    return Weights(name, former_name, [*loaded, *files.visible(source, "*.safetensors.index.json")])


def digest_files(source: Path) -> str | None:
    """The digest of all the weight files in a directory, or of one file."""
    digests = sampling.digest_each(_weight_files(source))
    return sampling.combine(digests.values()) if digests else None


def _kind(load_config: Any) -> str:
    load_format = str(load_config.load_format)
    if load_format in _PLAIN_FORMATS:
        return "auto"
    options = load_config.model_loader_extra_config  # which may say what to load
    if not options:
        return load_format
    return f"{load_format} {json.dumps(options, sort_keys=True, default=repr)}"


def _weight_files(source: Path) -> list[Path]:
    if source.is_file():
        return [source]
    others = [path for path in files.visible(source, "*") if path.suffix in _WHOLE]
    return files.visible(source, "*.safetensors") or others


def _loaded_files(source: Path, load_format: str) -> list[Path]:
    """The files that vLLM's default loader chooses, or none if it may read any."""
    if load_format not in _PLAIN_FORMATS:
        return []
    if load_format == "pt":
        return files.visible(source, "*.pt")
    consolidated = files.visible(source, "consolidated*.safetensors")
    is_mistral = bool(consolidated) and load_format in ("auto", "mistral")
    index = source / f"{'consolidated' if is_mistral else 'model'}.safetensors.index.json"
    if index.is_file():
        listed = {source / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        return sorted(path for path in listed if path.exists())
    return consolidated if is_mistral else []


def _is_consolidated(path: Path) -> bool:
    return path.name.startswith("consolidated")


def _moving_refs(model: Any, snapshot: Path) -> list[Path]:
    """If vLLM has not pinned a commit, the branch may have moved since it loaded the weights."""
    if getattr(model.revision, "resolved", None) or Path(model.model).exists():
        return []
    ref = snapshot.parent.parent / "refs" / (model.revision or "main")
    return [ref] if ref.exists() else []


def _unknown(model: Any) -> Unsupported:
    return Unsupported(
        f"kvd cannot tell which weights {model.model!r} has. "
        "Set weights_id in kv_connector_extra_config to a string that changes whenever they do"
    )
