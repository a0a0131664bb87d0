"""kvd's connector for vLLM. It decides which blocks to move, and never touches their bytes.

Importing this package does not import vLLM; asking for `KvdConnector` does.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .connector import KvdConnector

__all__ = ["KvdConnector", "register"]


def register() -> None:
    """The plugin entry point, which makes `kv_connector_module_path` optional."""
    from contextlib import suppress

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with suppress(ValueError):  # already registered: vLLM may load a plugin twice
        KVConnectorFactory.register_connector("KvdConnector", __name__, "KvdConnector")


def __getattr__(name: str) -> object:
    if name != "KvdConnector":
        raise AttributeError(name)
    from .compat import check_release

    check_release()  # first, since the connector's own imports would fail less clearly
    from .connector import KvdConnector

    return KvdConnector
