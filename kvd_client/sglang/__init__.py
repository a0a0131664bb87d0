"""kvd's external linker for SGLang. It decides which pages to move, and never touches their bytes.

The decisions are made in `kvd_client.engine.spmd`. This package translates for SGLang:

    linker.py     SGLang's hooks; start reading here
    pool.py       where a rank's KV lies, and what is refused at start
    namespace.py  the name of an engine's KV
    weights.py    the weights and adapters in that name, while they change
    compat.py     SGLang's private names

Importing this package does not import SGLang; asking for `KvdLinker` does.
"""

from importlib import metadata
from typing import TYPE_CHECKING

from ..errors import Unsupported

if TYPE_CHECKING:
    from .linker import KvdLinker

__all__ = ["KvdLinker"]

_SUPPORTED = "1.0."


def __getattr__(name: str) -> object:
    if name != "KvdLinker":
        raise AttributeError(name)
    release = metadata.version("sglang")
    if not release.startswith(_SUPPORTED):
        raise Unsupported(
            f"this kvd supports SGLang {_SUPPORTED}x, not {release}; "
            "install that SGLang, or a kvd that supports yours"
        )
    from .linker import KvdLinker

    return KvdLinker
