"""`--encrypt` between real daemons."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import msgpack
from support import programs
from support.daemons import kvd, until
from support.ranks import ENTRY, prompt

from kvd.cluster import messages
from kvd_client import Layout, Want

pytestmark = pytest.mark.slow

ENCRYPT = ["--encrypt"]
PIECES = [messages.Piece(0, 0, 4)]
KEY_SHARE = b"k" * 32


def ask(caller, request):
    """Replies to requests with another id are passed over."""
    caller.send(msgpack.encode((1, request)))
    while True:
        request_id, _, reply = msgpack.decode(caller.recv())
        if request_id == 1:
            return reply


def test_blocks_cross_both_small_and_larger_than_a_buffer(daemons, rank):
    a = daemons.member(flags=ENCRYPT, pool="200MiB")
    b = daemons.member(a, flags=ENCRYPT, pool="200MiB")
    large = Layout(layers=5, blocks=16, heads=2, head_bytes=1 << 20, block_tokens=16)
    rank(a).store(prompt("small", 150))
    rank(a, large, "large").store(prompt("large", 12))
    assert rank(b).fetch(prompt("small", 150)) == 150
    assert rank(b, large, "large").fetch(prompt("large", 12)) == 12
    assert b.counter("copied_bytes")["pull"] == 150 * ENTRY + (120 << 20)
    flags = [f"--run-dir={b.run_dir}", f"--peer=127.0.0.1:{a.port}", "--blocks=9", "--rounds=1"]
    assert json.loads(kvd("bench", *flags, "--json").stdout)["bytes"] == 18 << 20


@pytest.mark.parametrize(("flags", "is_readable"), [([], True), (ENCRYPT, False)])
def test_blocks_cannot_be_read_off_the_wire(flags, is_readable):
    programs.require_namespaces()
    script = Path(__file__).parents[1] / "support/wiretap.py"
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-P", script, *flags]
    result = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env=programs.with_test_support()
    )
    captured = json.loads(result.stdout)
    assert captured["bytes"] > 4 * ENTRY
    assert captured["has_blocks"] == is_readable


@pytest.mark.parametrize("holder_encrypts", [False, True])
def test_daemons_that_disagree_move_nothing(daemons, rank, holder_encrypts):
    a = daemons.member(flags=ENCRYPT if holder_encrypts else [])
    b = daemons.member(a, flags=[] if holder_encrypts else ENCRYPT)
    rank(a).store(prompt("a", 3))
    assert b.peer_states() == ["incompatible"]
    assert "set encrypt alike on all" in b.status()["peers"][0]["detail"]
    assert rank(b).fetch(prompt("a", 3)) == 0


def test_holder_gives_no_plaintext_and_encrypts_no_batch_twice(daemons, rank, caller):
    a = daemons.member(flags=[*ENCRYPT, "--peer-timeout=3s"])
    engine = rank(a)
    engine.store(prompt("a", 4))
    caller.connect(f"tcp://127.0.0.1:{a.port}")

    ask(caller, messages.Find(1, [Want(engine.cache.namespace, prompt("a", 4))]))
    for reads in (False, True):
        assert "encrypt" in ask(caller, messages.Pull(1, b"x", 0, PIECES, reads=reads))["message"]
    grant = ask(caller, messages.Pull(1, b"x", 0, PIECES, reads=True, key_share=KEY_SHARE))["grant"]
    assert grant["source"] is None
    assert ask(caller, messages.Encrypt(grant["id"], 0))["type"] == "encrypted"
    assert ask(caller, messages.Encrypt(grant["id"], 0))["code"] == "bad_request"
    until(a.is_quiet)
    assert ask(caller, messages.Keep(grant["id"]))["code"] == "expired"


def test_pullers_that_die_use_up_no_buffers(daemons, rank, caller):
    a = daemons.member(flags=[*ENCRYPT, "--peer-timeout=2s"])
    engine = rank(a)
    engine.store(prompt("a", 4))
    caller.connect(f"tcp://127.0.0.1:{a.port}")
    for lease in range(40):
        ask(caller, messages.Find(lease, [Want(engine.cache.namespace, prompt("a", 4))]))
        pull = messages.Pull(lease, b"x", 0, PIECES, reads=True, key_share=KEY_SHARE)
        grant = ask(caller, pull)["grant"]
        caller.send(msgpack.encode((0, messages.Encrypt(grant["id"], 0))))
    b = daemons.member(a, flags=ENCRYPT)
    assert rank(b).fetch(prompt("a", 4)) == 4
