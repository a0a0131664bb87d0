"""Encodes and decodes what KV events say about one entry.

The encoded metadata is stored with its entry and follows it into the pool file, to the disk and to
peers. Those treat it as opaque bytes. It outlives the daemon that wrote it, so the order of the
fields is part of the file formats and must not change.
"""

from typing import Any

import msgspec

from kvd_client.wire import MAX_NOTE, About, Store


class EventMetadata(msgspec.Struct, array_like=True, gc=False):
    model: str
    parent: bytes | None  # The hash of the previous block in the prompt.
    chained: bool  # The block can be loaded only together with its parent.
    tokens: list[int]
    extra_keys: Any
    about: About


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(EventMetadata)


def encode(store: Store, position: int, model: str, block_tokens: int) -> bytes | None:
    """Encode the metadata of the block at `position` in a store. Return None if it is too large."""
    first_token = position * block_tokens
    tokens = store.tokens or []
    metadata = EventMetadata(
        model=model,
        parent=store.hashes[position - 1] if position else store.parent,
        chained=store.chained,
        tokens=tokens[first_token : first_token + block_tokens],
        extra_keys=store.extra_keys[position] if store.extra_keys else None,
        about=store.about,
    )
    data = _encoder.encode(metadata)
    return data if len(data) <= MAX_NOTE else None


def decode(data: bytes | None) -> EventMetadata | None:
    """Decode an entry's metadata. Return None if it has none, or if the bytes are malformed."""
    if not data:
        return None
    try:
        return _decoder.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
