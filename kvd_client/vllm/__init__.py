"""kvd's connector for vLLM. It decides which blocks to move, and never touches their bytes.

The decisions are made in `kvd_client.engine`. This package translates for vLLM:

    connector.py      vLLM's hooks; start reading here
    scheduler.py      the scheduler half, with changes.py, groups.py, handoffs.py, confirmation.py
    lockstep.py       one scheduler half for a scheduler on every rank, with journal.py
    worker.py         the worker half, with memory.py
    placement.py      where a rank's KV lies, with pages.py, states.py, shards.py and parallel.py
    metadata.py       what the two halves send each other
    namespace.py      the name of an engine's KV, with weights.py, media.py, settings.py,
                      drafters.py and hub.py
    sharing.py        that name while weights and adapters change, with naming.py, loaded.py and
                      adapters.py
    limits.py         what a request allows kvd to keep and to load
    announcements.py  KV events
    stats.py          metrics
    support.py        what is refused at start
    compat/           vLLM's private names, and the differences between its releases

Importing this package does not import vLLM; asking for `KvdConnector` does.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .connector import KvdConnector

__all__ = ["KvdConnector", "register"]

# Dynamo's prefill worker takes only the connector names in a list of its own. It treats this one as
# NIXL, whose `kv_transfer_params` kvd follows, and vLLM gives it no meaning.
_NAME_FOR_DYNAMO = "NeuronNixlConnector"


def register() -> None:
    """The plugin entry point, which makes `kv_connector_module_path` optional."""
    from contextlib import suppress

    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with suppress(ValueError):  # already registered: vLLM may load a plugin twice
        KVConnectorFactory.register_connector("KvdConnector", __name__, "KvdConnector")


def __getattr__(name: str) -> object:
    if name not in ("KvdConnector", _NAME_FOR_DYNAMO):
        raise AttributeError(name)
    from .compat import check_release

    check_release()  # first, since the connector's own imports would fail less clearly
    from .connector import KvdConnector

    return KvdConnector
