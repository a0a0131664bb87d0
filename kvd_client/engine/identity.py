"""Turns everything that changes an engine's KV into the name of a namespace.

The name is the digest of named fields, and the daemon gets the fields too, so that it can say why
two engines do not share. Stored entries must keep their names, so none of this may ever change.
"""

import hashlib
import json
from typing import Any

_NOT_IDENTITY = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_LONGEST_VALUE = 48

Fields = dict[str, str]
"""The fields of a namespace, each as a short text or else as the digest of its text."""


def name_of(fields: Fields) -> str:
    return digest_of(text_of(fields))


def shorten(values: dict[str, Any]) -> Fields:
    texts = {name: text_of(value) for name, value in values.items()}
    return {
        name: text if len(text) <= _LONGEST_VALUE else digest_of(text)[:32]
        for name, text in texts.items()
    }


def portable(config: Any) -> Any:
    """A Hugging Face config without what only says where it came from."""
    if isinstance(config, dict):
        return {
            str(key): portable(inner) for key, inner in config.items() if key not in _NOT_IDENTITY
        }
    return config


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=repr)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
