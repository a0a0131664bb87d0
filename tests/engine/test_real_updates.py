"""Real engines whose weights change. Every answer must be that of an engine without kvd."""

import os
import random
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from support import models
from support.daemons import until
from support.made_up import tokens
from support.offline import Engine

pytestmark = pytest.mark.timeout(900)

PROMPTS = [
    tokens(stem, 96) + tokens(10 + tail, 70 + 9 * tail) for stem in range(2) for tail in range(4)
]
SMALL_STEPS = {"max_num_batched_tokens": 64, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each with the answers of an engine that started from it, and has no connector."""
    made = []
    for seed in range(3):
        path = models.make("llama", tmp_path_factory.mktemp("weights"), seed)
        with Engine(path, None) as plain:
            made.append(
                SimpleNamespace(path=path, answers=[plain.ask(prompt).tokens for prompt in PROMPTS])
            )
    assert len({tuple(answer) for each in made for answer in each.answers}) == len(made) * len(
        PROMPTS
    )
    return made


def hand_off(prefiller, decoder, prompt):
    params = prefiller.ask(prompt, 1, {"do_remote_decode": True}).params
    del params[
        "remote_prefill_cached_tokens"
    ]  # which vLLM would report in place of the decoder's own hit
    return decoder.ask(prompt, params=params)


def test_replicas_part_at_an_update_and_meet_again_at_a_version(daemons, checkpoints):
    daemon = daemons.start(pool="128MiB")
    base, tuned, _ = checkpoints
    with (
        Engine(base.path, daemon) as first,
        Engine(base.path, daemon, tensor_parallel_size=2) as second,
    ):
        first.ask(PROMPTS[0])
        first.reload_weights(tuned.path)
        assert first.ask(PROMPTS[0])[:2] == (tuned.answers[0], 0)
        assert first.ask(PROMPTS[4])[:2] == (tuned.answers[4], 0)
        assert first.ask(PROMPTS[4])[:2] == (tuned.answers[4], 160)
        assert second.ask(PROMPTS[0])[:2] == (base.answers[0], 160)
        assert second.ask(PROMPTS[4])[:2] == (base.answers[4], 0)
        assert sorted(each["shares"] for each in daemon.status()["engines"]) == [False, True]

        for engine in (first, second):
            engine.core("set_weight_version", "step-1")
        first.ask(PROMPTS[1])
        assert second.ask(PROMPTS[1])[:2] == (
            base.answers[1],
            0,
        )  # that version, but not those weights

        second.reload_weights(tuned.path)
        second.settle()
        assert second.ask(PROMPTS[1])[:2] == (tuned.answers[1], 160)
        assert hand_off(first, second, PROMPTS[6])[:2] == (tuned.answers[6], len(PROMPTS[6]) - 1)
        until(lambda: len({each["namespace"] for each in daemon.status()["attachments"]}) == 1)
        assert [
            (each["weights_version"], each["shares"]) for each in daemon.status()["engines"]
        ] == [("step-1", True)] * 2


class Replica:
    def __init__(self, daemon, checkpoint, stack):
        self._daemon = daemon
        self._running = stack.enter_context(ExitStack())
        self.restart(checkpoint)

    def restart(self, checkpoint):
        self._running.close()
        self.engine = self._running.enter_context(
            Engine(checkpoint.path, self._daemon, **SMALL_STEPS)
        )
        self.checkpoint = checkpoint


class Interleaving:
    """Each method is one thing that happens to one of two replicas."""

    def __init__(self, seed, checkpoints, replicas):
        self.seen = Counter()
        self._random = random.Random(seed)
        self._checkpoints = checkpoints
        self._replicas = replicas

    def run(self, steps, restarts):
        actions = [self.request] * 6 + [self.hand_off, self.pause, self.update, self.update_both]
        plan = self._random.choices(actions, k=steps) + [self.restart] * restarts
        self._random.shuffle(plan)
        for action in plan:
            self._random.shuffle(self._replicas)
            print(action.__name__)
            action(*self._replicas)

    def request(self, replica, _):
        number = self._random.randrange(len(PROMPTS))
        forget = self._random.random() < 0.7
        answer = replica.engine.ask(PROMPTS[number], forget=forget)
        assert answer.tokens == replica.checkpoint.answers[number]
        self.seen["hits"] += forget and answer.cached > 0

    def hand_off(self, prefiller, decoder):
        number = self._random.randrange(len(PROMPTS))
        answer = hand_off(prefiller.engine, decoder.engine, PROMPTS[number])
        assert answer.tokens == decoder.checkpoint.answers[number]
        self.seen["hand-offs"] += answer.cached == len(PROMPTS[number]) - 1

    def pause(self, replica, _):
        numbers = self._begin_requests(replica)
        replica.engine.core("pause_scheduler", "keep", self._random.random() < 0.5)
        replica.engine.core("resume_scheduler")
        assert replica.engine.finish() == [replica.checkpoint.answers[number] for number in numbers]

    def update(self, replica, _):
        version = self._random.choice([None, None, "used for any weights", "right"])
        self._update(replica, self._random.choice(self._checkpoints), version)

    def update_both(self, *replicas):
        checkpoint = self._random.choice(self._checkpoints)
        for replica in replicas:
            self._update(replica, checkpoint, "right")

    def restart(self, replica, _):
        replica.restart(self._random.choice(self._checkpoints))

    def _begin_requests(self, replica):
        numbers = self._random.sample(range(len(PROMPTS)), 3)
        assert replica.engine.core("reset_prefix_cache")
        replica.engine.begin(
            [PROMPTS[number] for number in numbers], steps=self._random.randrange(8)
        )
        return numbers

    def _update(self, replica, checkpoint, version):
        """Requests that span it mix weights even without kvd, so only later ones are compared."""
        engine = replica.engine
        self._begin_requests(replica)
        pause = self._random.choice(["none", "keeps caches", "clears caches"])
        if pause != "none":
            engine.core("pause_scheduler", "keep", pause == "clears caches")
        engine.reload_weights(checkpoint.path)
        if version:
            engine.core("set_weight_version", checkpoint.path if version == "right" else version)
        if pause != "none":
            engine.core("resume_scheduler")
        engine.finish()
        if pause != "clears caches":
            assert engine.core("reset_prefix_cache")
        replica.checkpoint = checkpoint


@pytest.mark.parametrize("seed", os.environ.get("KVD_TEST_SEEDS", "1").split())
def test_interleaved_requests_updates_pauses_and_restarts(daemons, checkpoints, seed):
    a = daemons.member(pool="64MiB")
    b = daemons.member(a, pool="64MiB")
    with ExitStack() as stack:
        run = Interleaving(
            seed, checkpoints, [Replica(daemon, checkpoints[0], stack) for daemon in (a, b)]
        )
        run.run(steps=150, restarts=3)
    print(run.seen)
    assert run.seen["hits"] >= 20 and run.seen["hand-offs"] >= 1
    assert b.counter("copied_bytes")["pull"]
