"""Turns a prompt's token ids into keys, in the way that its model's engine has described.

That way is vLLM's: each hash covers the hash before it, its tokens, and for the first block the
cache salt. An engine's scheme comes with a hash that the engine has computed itself. So if its
release hashes in another way, the result is an error, and not a prompt that seems to be absent.
"""

import asyncio
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import cbor2
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from kvd.manager.tenants import Models
from kvd_client.errors import BadRequest, Unsupported
from kvd_client.wire import MAX_BLOCKS, PROOF_SALT, KeyScheme, Prompt, Want, proof_prompt

_MOST_MODELS = 256
_TOKENS_A_TURN = 8192

_pickle = partial(pickle.dumps, protocol=5)
_cbor = partial(cbor2.dumps, canonical=True)
_ALGORITHMS: dict[str, Callable[[object], bytes]] = {
    "sha256": lambda block: hashlib.sha256(_pickle(block)).digest(),
    "sha256_cbor": lambda block: hashlib.sha256(_cbor(block)).digest(),
    "xxhash": lambda block: xxh3_128_digest(_pickle(block)),
    "xxhash_cbor": lambda block: xxh3_128_digest(_cbor(block)),
}


class KeySchemes:
    """A model's scheme is that of the engine that described itself last, even if it has gone."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._by_model: dict[str, KeyScheme | None] = {}

    def set(self, model: str, scheme: KeyScheme | None) -> None:
        earlier = self._by_model.pop(model, None)
        self._by_model[model] = scheme or earlier
        if len(self._by_model) > _MOST_MODELS:
            del self._by_model[next(iter(self._by_model))]

    async def wants_of(self, prompt: Prompt) -> list[Want]:
        scheme = self._checked_scheme(prompt.model)
        hashes: list[bytes] = []
        for block_hash in _hashes(scheme, prompt.tokens, prompt.cache_salt):
            hashes.append(block_hash)
            if len(hashes) * scheme.hash_tokens % _TOKENS_A_TURN < scheme.hash_tokens:
                await asyncio.sleep(0)
        return [_filled(want, scheme, hashes, len(prompt.tokens)) for want in scheme.groups]

    def _checked_scheme(self, model: str) -> KeyScheme:
        if model not in self._by_model and self._models.namespaces_of(model):
            raise Unsupported(
                f"the engine of {model!r} has not said how it hashes prompts; "
                "wait until it has started, or upgrade its kvd_client"
            )
        if model not in self._by_model:
            known = ", ".join(map(repr, sorted(self._by_model)))
            fix = f"give one of {known}" if known else "ask on a node that runs it"
            raise BadRequest(f"no engine of the model {model!r} has used this daemon; {fix}")
        scheme = self._by_model[model]
        if not scheme or not _is_reproduced(scheme):
            raise Unsupported(
                f"the daemon cannot hash prompts as the engine of {model!r} does; "
                "it can only for vLLM, and there it may need a newer kvd on both sides"
            )
        return scheme


def _is_reproduced(scheme: KeyScheme) -> bool:
    if scheme.algorithm not in _ALGORITHMS or not scheme.groups:
        return False
    if any(want.namespace.block_tokens % scheme.hash_tokens for want in scheme.groups):
        return False
    *_, last = _hashes(scheme, proof_prompt(scheme.hash_tokens, scheme.lookahead), PROOF_SALT)
    return last == scheme.proof


def _hashes(scheme: KeyScheme, tokens: Sequence[int], cache_salt: str | None) -> Iterator[bytes]:
    digest = _ALGORITHMS[scheme.algorithm]
    parent = scheme.first_parent
    step = scheme.hash_tokens
    for end in range(step, len(tokens) - scheme.lookahead + 1, step):
        extra: object = (("cache_salt", cache_salt),) if cache_salt and end == step else None
        if scheme.lookahead:
            extra = (extra, *tokens[end : end + scheme.lookahead])
        parent = digest((parent, tuple(tokens[end - step : end]), extra))
        yield parent


def _filled(want: Want, scheme: KeyScheme, hashes: list[bytes], tokens: int) -> Want:
    """A block's key is the last of its hashes."""
    if scheme.spares_last_token and not want.beyond:
        tokens -= 1
    blocks = min(max(0, tokens) // want.namespace.block_tokens, MAX_BLOCKS)
    step = want.namespace.block_tokens // scheme.hash_tokens
    return replace(want, hashes=hashes[step - 1 : blocks * step : step])
