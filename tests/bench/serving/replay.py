"""Plays sessions against servers. A session sends its next turn once the last one is answered."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kvd.bench.vllm_server import Completion


class Replay(NamedTuple):
    sessions: list[list[Completion]]
    seconds: float

    @property
    def turns(self):
        return [turn for session in self.sessions for turn in session]

    @property
    def output_tokens_a_second(self):
        return sum(len(turn.tokens) for turn in self.turns) / self.seconds

    @property
    def computed_share(self):
        cached = sum(turn.cached_tokens for turn in self.turns)
        return 1 - cached / sum(turn.prompt_tokens for turn in self.turns)


def play(name, traffic, workload, engines, reference):
    """Every contender gets the same prompts, pauses and routes.

    So the answers within the prompts are those of `reference`, an earlier replay, if there is one.
    """

    def play_session(number):
        draws = random.Random(f"{name} {number}")
        prompt = workload.prompt(f"{name} system", traffic.system_tokens)
        prompt += workload.prompt(f"{name} {number}", traffic.first_tokens)
        turns = []
        for turn in range(traffic.turns):
            time.sleep(draws.uniform(0.5, 1.5) * traffic.pause_seconds)
            engine = engines[int(draws.random() * len(engines))]
            output_tokens = round(draws.uniform(0.5, 1.5) * traffic.output_tokens)
            turns.append(engine.complete(prompt, output_tokens, ignore_eos=True))
            answer = reference.sessions[number][turn] if reference else turns[-1]
            message_tokens = round(draws.uniform(0.5, 1.5) * traffic.message_tokens)
            message = workload.prompt(f"{name} {number} {turn}", message_tokens)
            prompt = prompt + answer.tokens + message
        return turns

    start = time.perf_counter()
    with ThreadPoolExecutor(traffic.sessions) as threads:
        sessions = list(threads.map(play_session, range(traffic.sessions)))
    return Replay(sessions, time.perf_counter() - start)


def same_answers(replay, reference, compared_tokens=None):
    pairs = zip(replay.turns, reference.turns, strict=True)
    return sum(a.tokens[:compared_tokens] == b.tokens[:compared_tokens] for a, b in pairs)
