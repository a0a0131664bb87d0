"""Messages as a released client sent them. Each protocol version has a file that never changes."""

import json
from pathlib import Path

from msgspec import msgpack


def exchanges(version=1):
    lines = (
        (Path(__file__).parents[1] / f"recorded/protocol-{version}.jsonl").read_text().splitlines()
    )
    return [
        each | {side: msgpack.decode(bytes.fromhex(each[side])) for side in ("request", "reply")}
        for each in map(json.loads, lines)
    ]
