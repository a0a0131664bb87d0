"""The daemon's own event sockets, which speak as vLLM's publisher does."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import zmq

from ..channel import Channel, private_sockets
from ..errors import StartError
from ..node import Node
from ..settings import Endpoint
from . import notes
from .announcer import Announcer
from .stream import Stream

_QUEUED_BATCHES = 128  # a subscriber; beyond that it misses some, and sees the gap
_MOST_MODELS = 64
_MOST_REPLAYS = 16
_REPLAY_SECONDS = 30.0
_END = [b"", (-1).to_bytes(8, "big", signed=True), b""]
log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, node: Node, announcer: Announcer) -> None:
        self._node = node
        self._announcer = announcer
        self._context: zmq.Context[Any] = (
            zmq.Context()
        )  # whose I/O thread local clients do not wait for
        self._outlets: dict[str | None, Channel] = {}  # by model; None serves the others
        self._has_topics = "{model}" in (node.settings.events_topic or "")
        self._marker = node.settings.run_dir / "events-model"
        self._channels: list[Channel] = []
        self._streams: list[Stream] = []
        self._replays: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        for each in self._node.settings.events:
            self._add_outlet(each)
        for each in self._node.settings.events_replay:
            self._serve_replays(each)
        held = dict(self._held_models())
        with suppress(OSError, UnicodeError):
            if not self._has_topics and (model := self._marker.read_text()) in held:
                held = {model: held[model]} | held
        for model, name in held.items():
            if stream := self._stream_for(model):
                stream.follow(model, name)

    def follow_attached(self, engines: list[tuple[str, str]]) -> None:
        """Of a model's namespaces, that of an attached engine is the one whose blocks can be loaded."""
        for model, name in engines:
            stream = self._stream_for(model)
            if stream and (stream.model, stream.namespace) not in engines:
                stream.follow(model, name)
            elif not stream and None in self._outlets:
                log.warning(
                    "%s has no events; add --events MODEL=ENDPOINT, or put {model} in --events-topic",
                    model,
                )

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "model": each.model,
                "topic": each.topic.decode(),
                "endpoint": self._outlet_of(each.model).socket.get_string(zmq.LAST_ENDPOINT),
            }
            for each in self._streams
        ]

    def close(self) -> None:
        for task in (*self._replays, *(each.task for each in self._streams)):
            task.cancel()
        for channel in self._channels:
            channel.close()
        self._context.destroy(linger=0)

    def _open(self, kind: int, endpoint: Endpoint, flag: str) -> zmq.Socket[Any]:
        socket: zmq.Socket[Any] = self._context.socket(kind)
        socket.sndhwm, socket.rcvhwm, socket.maxmsgsize = _QUEUED_BATCHES, 16, 4096
        socket.ipv6 = "[" in endpoint.address
        if kind == zmq.XPUB:
            socket.xpub_verbose = True  # tells of every subscriber, not only a topic's first
        try:
            with private_sockets():
                (socket.connect if endpoint.connects else socket.bind)(endpoint.address)
        except zmq.ZMQError as error:
            raise StartError(
                f"cannot use {endpoint.address} ({error}); give {flag} a free endpoint of this machine"
            ) from None
        return socket

    def _add_outlet(self, endpoint: Endpoint) -> None:
        def on_subscription(frames: list[bytes]) -> None:
            for stream in self._streams_at(endpoint):
                if frames[0][:1] == b"\x01" and stream.topic.startswith(frames[0][1:]):
                    stream.want_snapshot()

        socket = self._open(zmq.XPUB, endpoint, "--events")
        self._channels.append(channel := Channel(socket, on_subscription))
        self._outlets[endpoint.model] = channel
        self._add_stream(endpoint.model)

    def _outlet_of(self, model: str | None) -> Channel:
        return self._outlets[model if model in self._outlets else None]

    def _streams_at(self, endpoint: Endpoint) -> list[Stream]:
        return [
            each
            for each in self._streams
            if self._outlet_of(each.model) is self._outlets[endpoint.model]
        ]

    def _add_stream(self, model: str | None) -> Stream:
        def send(frames: list[bytes]) -> None:
            channel.socket.send_multipart(frames)
            channel.poke()

        channel = self._outlet_of(model)
        self._streams.append(Stream(model, self._node.settings, self._announcer, send))
        return self._streams[-1]

    def _stream_for(self, model: str) -> Stream | None:
        """With no topic to keep models apart, the common endpoint stays with its first: a router cannot tell."""
        if found := next((each for each in self._streams if each.model == model), None):
            return found
        if found := next((each for each in self._streams if each.model is None), None):
            with suppress(OSError):
                self._marker.write_text(model)
            return found
        has_room = self._has_topics and None in self._outlets and len(self._streams) < _MOST_MODELS
        return self._add_stream(model) if has_room else None

    def _held_models(self) -> Iterator[tuple[str, str]]:
        """With their namespaces, the one used last at the end."""
        table, disk, found = self._node.cache.table, self._node.disk, []
        for namespace, places in disk.catalog.places.items() if disk else ():
            newest = next(reversed(places))
            found.append(
                (
                    (0, places[newest]),
                    namespace.name,
                    disk.catalog.note_of(namespace, newest)[1] if disk else None,
                )
            )
        for namespace, space in self._node.cache.spaces.items():
            entries = np.fromiter(space.entries.values(), np.int64)
            if len(entries := entries[table.note[entries].astype(bool)]):
                last = entries[table.used[entries].argmax()]
                found.append(((1, int(table.used[last])), namespace.name, table.note[last]))
        for _, name, data in sorted(found, key=lambda each: each[0]):
            if note := notes.decode(data):
                yield note.model, name

    def _serve_replays(self, endpoint: Endpoint) -> None:
        def receive(frames: list[bytes]) -> None:
            if len(frames) == 3 and len(frames[2]) == 8 and len(self._replays) < _MOST_REPLAYS:
                streams = self._streams_at(endpoint)
                task = asyncio.create_task(
                    self._replay(channel, frames[0], streams, int.from_bytes(frames[2], "big"))
                )
                self._replays.add(task)
                task.add_done_callback(self._replays.discard)

        socket = self._open(zmq.ROUTER, endpoint, "--events-replay")
        socket.router_mandatory = True
        self._channels.append(channel := Channel(socket, receive))

    async def _replay(
        self, channel: Channel, client: bytes, streams: list[Stream], start: int
    ) -> None:
        async def send(frames: list[bytes]) -> None:
            while True:
                try:
                    channel.socket.send_multipart([client, b"", *frames], zmq.NOBLOCK)
                    return await asyncio.sleep(0)
                except zmq.Again:
                    await asyncio.sleep(0.01)
                finally:
                    channel.poke()

        with suppress(TimeoutError, zmq.ZMQError):  # the subscriber has stopped reading, or gone
            async with asyncio.timeout(_REPLAY_SECONDS):
                for stream in streams:
                    async for number, payload in stream.since(start):
                        await send([stream.topic, number.to_bytes(8, "big"), payload])
                await send(_END)
