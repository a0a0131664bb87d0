"""`kvd status --watch`: what happens each second."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.text import Text

from kvd_client import Client, KvdError

from ..units import format_size
from .status import TIMEOUT, render, rows, shares

_INTERVAL = 1.0


def watch(run_dir: Path, *, as_json: bool) -> None:
    with Client(run_dir, timeout=TIMEOUT, operator=True) as client:
        frames = _frames(client, as_json)
        if as_json or not sys.stdout.isatty():
            for frame in frames:
                print(frame, flush=True)
        with Live(auto_refresh=False) as live:
            for frame in frames:
                live.update(Text(frame), refresh=True)


def _frames(client: Client, as_json: bool) -> Iterator[str]:
    before: dict[str, Any] = {}
    while True:
        try:
            now = client.status()
        except KvdError as error:
            yield json.dumps({"error": str(error)}) if as_json else f"kvd: {error}"
        else:
            recent = list(_rates(before, now)) if before.get("boot") == now["boot"] else []
            yield json.dumps(now) if as_json else render(now, [*recent, *_state(now)])
            before = now
        time.sleep(_INTERVAL)


def _state(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Short enough for a terminal, with many ranks and peers too."""
    yield from (
        row
        for row in rows(status)
        if row[0] in ("PAUSED", "WARNING", "pool", "disk", "would hit", "directory")
    )
    engines = {(each["label"], each["pid"]) for each in status["attachments"]}
    for label, count in Counter(label for label, _ in engines).items():
        yield "attached", f"{label}: {count} worker{'s' * (count > 1)}"
    others = [each for each in status["peers"] if each["state"] != "self"]
    for transport, count in Counter(
        each["transport"] for each in others if each["state"] == "up"
    ).items():
        yield "peers", f"{count} up{transport and f' over {transport}'}"
    yield from (
        ("peer", f"{each['address']} {each['state']}") for each in others if each["state"] != "up"
    )


def _rates(before: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, str]]:
    seconds = max(now["uptime"] - before["uptime"], _INTERVAL)

    def rate(name: str) -> Any:
        old, new = before["counters"][name], now["counters"][name]
        if isinstance(new, dict):
            return {label: (count - old.get(label, 0)) / seconds for label, count in new.items()}
        return (new - old) / seconds

    tokens, evictions = (
        rate("lookup_tokens"),
        (now["pool"]["evictions"] - before["pool"]["evictions"]) / seconds,
    )
    counts = f"{rate('lookups'):.0f} lookups of {tokens:.0f} tokens, {rate('stored_blocks'):.0f} blocks stored"
    yield "a second", f"{counts}, {evictions:.0f} evicted"
    yield "hits now", shares(rate("hit_tokens"), tokens)
    yield "misses now", shares(rate("missed_tokens"), tokens)
    moving = [
        f"{path} {format_size(each)}/s" for path, each in rate("copied_bytes").items() if each
    ]
    yield "moving", ", ".join(moving) or "nothing"
    yield "", ""
