"""Checks the extra keys of a store. The daemon passes them on in events, and never uses them."""

from collections.abc import Iterable
from itertools import chain

import msgspec

from kvd_client.errors import BadRequest
from kvd_client.wire import MAX_EXTRA_KEYS_DEPTH, MAX_EXTRA_KEYS_VALUES, MAX_NOTE

_TOO_DEEP = f"extra_keys may be nested at most {MAX_EXTRA_KEYS_DEPTH} deep; use flat tuples"


def check(extra_keys: list[msgspec.Raw], blocks: int) -> None:
    if len(extra_keys) != blocks:
        raise BadRequest(f"{len(extra_keys)} extra_keys; give one for each block, or None for it")
    values = 0
    for encoded in extra_keys:
        # One byte is a plain value such as None. A key that is too long is never announced, and
        # so never decoded.
        if 1 < len(encoded) <= MAX_NOTE:
            values += _count_values(encoded)
        if values > MAX_EXTRA_KEYS_VALUES:
            raise BadRequest(
                f"the extra_keys of one store may hold {MAX_EXTRA_KEYS_VALUES} values; "
                "store fewer blocks at a time"
            )


def _count_values(encoded: msgspec.Raw) -> int:
    try:
        level = [msgspec.msgpack.decode(encoded)]
    except RecursionError:
        raise BadRequest(_TOO_DEEP) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise BadRequest(f"malformed extra_keys: {error}") from None
    count = 0
    for _ in range(MAX_EXTRA_KEYS_DEPTH + 1):
        count += len(level)
        level = list(chain.from_iterable(map(_members, level)))
        if not level:
            return count
    raise BadRequest(_TOO_DEEP)


def _members(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return chain(value, value.values())
    return value if isinstance(value, list | tuple) else ()
