"""Today's daemon goes on serving the clients of every released protocol version."""

from contextlib import closing

import pytest
from msgspec import msgpack
from support.raw import Raw
from support.recorded import exchanges

from kvd_client import SharedMemory, wire


@pytest.mark.parametrize("version", range(wire.OLDEST_VERSION, wire.NEWEST_VERSION + 1))
def test_recorded_session_gets_the_recorded_replies(daemon, version):
    recording, boot = exchanges(version), daemon.status()["boot"]
    with (
        closing(Raw(daemon, False, recording[0]["request"]["session"])) as client,
        SharedMemory(4096) as memory,
    ):
        memory.buffer[:] = bytes(range(256)) * 16
        for each in recording:
            request = each["request"] | ({"boot": boot} if each["request"].get("boot") else {})
            if request.get("ticket"):
                request["ticket"] = f"{boot:x}-{request['ticket'].partition('-')[2]}"
            if each["socket"] == "lifeline":
                reply = client.on_lifeline(request, [memory.fd] * (request["type"] == "attach"))
            else:
                _, reply = client.ask(msgpack.encode((1, request)))
            assert {name: reply.get(name) for name in each["reply"]} == each["reply"], each["what"]
        assert memory.buffer[64:96] == memory.buffer[:32]
