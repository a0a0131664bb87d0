"""What the daemon does with the entries and the description of an engine whose weights change."""

import pytest
from support.daemons import kvd, until
from support.ranks import ENTRY, prompt


def replace_weights(engine, name):
    earlier = engine.cache
    engine.cache = engine.client.attach(
        engine.memory, engine.layout, name, replaces=earlier.namespace.name
    )
    earlier.close().result(30)


@pytest.mark.parametrize("policy", ["lru", "reuse"])
@pytest.mark.parametrize("is_still_used", [False, True])
def test_entries_of_replaced_weights_go_first_unless_an_engine_has_them(
    daemons, rank, policy, is_still_used
):
    daemon = daemons.start(f"--eviction={policy}")
    third = daemon.status()["pool"]["capacity_bytes"] // ENTRY // 3
    bystander, trainee = rank(daemon, namespace="other"), rank(daemon, namespace="step 1")
    bystander.store(oldest := prompt("oldest", third))
    trainee.store(superseded := prompt("superseded", third))
    if is_still_used:
        rank(daemon, namespace="step 1")
    replace_weights(trainee, "step 2")
    trainee.store(prompt("new", 2 * third))
    kept = bystander.peek(oldest), rank(daemon, namespace="step 1").peek(superseded)
    assert kept[is_still_used] == third
    assert kept[not is_still_used] <= 2


def test_description_outlives_a_restart_and_stays_text(daemon, rank):
    engine = rank(daemon, required=False)
    engine.client.describe_engine("policy", "model", "v\n1\udc80" + "x" * 5000, refusal="because")
    until(lambda: daemon.status()["engines"])
    daemon.kill()
    daemon.start()
    until(lambda: engine.client.boot and daemon.status()["engines"])
    (line,) = [
        line
        for line in kvd("status", "--run-dir", daemon.run_dir).stdout.splitlines()
        if "policy" in line
    ]
    assert line.split()[0] == "WARNING" and line.endswith("does not share: because")
