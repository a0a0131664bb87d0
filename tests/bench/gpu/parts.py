"""The measurements. Each part takes a contender's engines, and yields `Measurement`s."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .engine import BenchmarkError
from .results import Kind, Measurement

STORE_TIMEOUT = 90  # the first store may wait for a pool to be pinned
QUESTION_TOKENS = 16
# Between timed requests, so that none pays for the clean-up after the one before.
PAUSE_SECONDS = 0.05


def _rounds(setup, sample):
    """Call `sample` with each round's number. The first round only warms up."""
    samples = []
    for number in range(1 + setup.rounds):
        time.sleep(PAUSE_SECONDS)
        samples.append(sample(number))
    return samples[1:]


def _seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _wait_until_stored(engine, prompt):
    deadline = time.monotonic() + STORE_TIMEOUT
    while time.monotonic() < deadline:
        engine.reset_prefix_cache()
        before = engine.cached_tokens()
        engine.generate(prompt, 1)
        if engine.cached_tokens_since(before).external >= len(prompt) - 1:
            return
    raise BenchmarkError(f"no hit on {len(prompt) - 1} tokens within {STORE_TIMEOUT} s")


def _count_problems(source, actual, expected):
    if actual >= expected:
        return []
    return [f"only {actual} of {expected} tokens came from {source}"]


def _output_problems(actual, expected):
    if actual == expected:
        return []
    return [f"the output differs from a local hit's: {actual} against {expected}"]


def _require_output_to_depend_on_kv(setup, engine):
    """Without this, equal outputs would prove nothing."""
    prompt = setup.workload.prompt("control", min(setup.workload.prefix_lengths) + 1)
    engine.generate(prompt, 1)
    intact = engine.output(prompt)
    if engine.output(prompt) != intact:
        raise BenchmarkError("two local hits give different outputs, so no hit can be checked")
    engine.erase_kv_cache()
    if engine.output(prompt).tokens == intact.tokens:
        raise BenchmarkError("erasing the KV cache did not change the model's tokens")


def ttft(setup, engine):
    for length in setup.workload.prefix_lengths:
        yield from _ttft_of_length(setup, engine, length)
    _require_output_to_depend_on_kv(setup, engine)


def _ttft_of_length(setup, engine, length):
    # vLLM always computes a prompt's last token, so every kind of hit leaves exactly that one.
    prompt = setup.workload.prompt("ttft", length + 1)
    all_rounds = (1 + setup.rounds) * length
    engine.generate(prompt, 1)
    expected = engine.output(prompt)

    before = engine.cached_tokens()
    samples = _rounds(setup, lambda _: engine.ttft_ms(prompt))
    local = engine.cached_tokens_since(before).local
    problems = _count_problems("vLLM's own cache", local, all_rounds)
    yield Measurement(Kind.LOCAL_HIT, length, samples, problems)

    def after_reset(_):
        engine.reset_prefix_cache()
        time.sleep(PAUSE_SECONDS)
        return engine.ttft_ms(prompt)

    if not engine.has_connector:
        yield Measurement(Kind.HIT, length, _rounds(setup, after_reset), [])
        return

    _wait_until_stored(engine, prompt)
    before = engine.cached_tokens()
    samples = _rounds(setup, after_reset)
    engine.reset_prefix_cache()
    engine.erase_kv_cache()  # or a load that copies nothing could find the old bytes in place
    problems = _output_problems(engine.output(prompt), expected)
    external = engine.cached_tokens_since(before).external
    problems += _count_problems("the connector", external, all_rounds + length)
    yield Measurement(Kind.HIT, length, samples, problems)


def throughput(setup, engine):
    workload = setup.workload

    def prefill_rate(number):
        seeds = [f"prefill {number} {index}" for index in range(workload.prefill_batch)]
        prompts = [workload.prompt(seed, workload.document_tokens) for seed in seeds]
        seconds = _seconds(engine.generate, prompts, 1)
        return workload.prefill_batch * workload.document_tokens / seconds

    def decode_rate(number):
        seconds = _decode_seconds(workload, engine, f"throughput {number}")
        return workload.decode_batch * workload.output_tokens / seconds

    for kind, size, rate in [
        (Kind.PREFILL_RATE, workload.document_tokens, prefill_rate),
        (Kind.DECODE_RATE, workload.decode_batch, decode_rate),
    ]:
        before = engine.cached_tokens()
        samples = _rounds(setup, rate)
        hits = sum(engine.cached_tokens_since(before))
        problems = [f"{hits} tokens of unseen prompts were hits"] if hits else []
        yield Measurement(kind, size, samples, problems)


def _decode_seconds(workload, engine, seed):
    seeds = [f"{seed} {index}" for index in range(workload.decode_batch)]
    prompts = [workload.prompt(seed, QUESTION_TOKENS) for seed in seeds]
    return _seconds(engine.generate, prompts, workload.output_tokens)


def decode(setup, engine):
    """Time a decoding batch while hits arrive at a steady pace.

    The hits are on one document, which stays in vLLM's cache, or on each of many in turn. Those
    do not fit there together, so every hit is a load. The two differ only in the copies.
    """
    workload = setup.workload
    length = workload.document_tokens
    count = workload.cache_tokens // length * 4 // 3
    documents = [workload.prompt(f"document {index}", length + 1) for index in range(count)]

    engine.generate(documents[0], 1)
    samples, _ = _decode_beside_hits(setup, engine, "local", documents[:1])
    yield Measurement(Kind.DECODE_BESIDE_LOCAL_HITS, length, samples, [])
    if not engine.has_connector:
        return

    for document in documents:
        engine.generate(document, 1)
        _wait_until_stored(engine, document)
    engine.reset_prefix_cache()
    before = engine.cached_tokens()
    samples, requests = _decode_beside_hits(setup, engine, "loads", documents)
    external = engine.cached_tokens_since(before).external
    problems = _count_problems("the connector", external, requests.count * length)
    yield Measurement(Kind.DECODE_BESIDE_LOADS, length, samples, problems)
    rates = [rate * length * workload.token_bytes / 1e9 for rate in requests.rates[1:]]
    yield Measurement(Kind.LOAD_RATE, length, rates, problems)


class _PacedRequests:
    """One request at a time, each no sooner than `interval` after the one before."""

    def __init__(self, engine, prompts, interval):
        self._engine = engine
        self._prompts = itertools.cycle(prompts)
        self._interval = interval
        self.count = 0
        self.rates = []  # requests a second, for each call of `send_until`

    def send_until(self, stop):
        start = time.perf_counter()
        sent = 0
        while True:
            seconds = _seconds(self._engine.generate, next(self._prompts), 1)
            sent += 1
            if stop.wait(max(0, self._interval - seconds)):
                break
        self.count += sent
        self.rates.append(sent / (time.perf_counter() - start))


def _decode_beside_hits(setup, engine, seed, documents):
    workload = setup.workload
    requests = _PacedRequests(engine, documents, workload.seconds_between_hits)

    def ms_per_token(number):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(requests.send_until, stop)
            try:
                seconds = _decode_seconds(workload, engine, f"{seed} {number}")
            finally:
                stop.set()
            sending.result()
        return 1000 * seconds / workload.output_tokens

    return _rounds(setup, ms_per_token), requests


def handoff(setup, prefiller, decoder):
    _wait_for_first_handoff(setup, prefiller, decoder)
    for length in setup.workload.prefix_lengths:
        yield from _handoff_of_length(setup, prefiller, decoder, length)
    _require_output_to_depend_on_kv(setup, decoder)


def _prefill(prefiller, prompt):
    """Return what a proxy would add to the decoder's request."""
    response = prefiller.generate(prompt, 1, kv_transfer_params={"do_remote_decode": True})
    return {"kv_transfer_params": response["kv_transfer_params"]}


def _wait_for_first_handoff(setup, prefiller, decoder):
    length = min(setup.workload.prefix_lengths)
    deadline = time.monotonic() + STORE_TIMEOUT
    for attempt in itertools.count():
        prompt = setup.workload.prompt(f"first hand-off {attempt}", length + 1)
        before = decoder.cached_tokens()
        decoder.generate(prompt, 1, **_prefill(prefiller, prompt))
        if decoder.cached_tokens_since(before).external >= length:
            return
        if time.monotonic() > deadline:
            raise BenchmarkError(f"no hand-off succeeded within {STORE_TIMEOUT} s")


def _handoff_of_length(setup, prefiller, decoder, length):
    def prefill_and_decoder_ms(number):
        prompt = setup.workload.prompt(f"hand-off {number}", length + 1)
        start = time.perf_counter()
        fields = _prefill(prefiller, prompt)
        prefill_ms = 1000 * (time.perf_counter() - start)
        return prefill_ms, decoder.ttft_ms(prompt, **fields)

    before = decoder.cached_tokens()
    samples = _rounds(setup, prefill_and_decoder_ms)

    prompt = setup.workload.prompt("checked hand-off", length + 1)
    decoder.reset_prefix_cache()
    decoder.erase_kv_cache()
    actual = decoder.output(prompt, **_prefill(prefiller, prompt))
    problems = _output_problems(actual, prefiller.output(prompt))
    external = decoder.cached_tokens_since(before).external
    problems += _count_problems("the prefiller", external, (2 + setup.rounds) * length)

    yield Measurement(Kind.HANDOFF, length, [decoder_ms for _, decoder_ms in samples], problems)
    yield Measurement(Kind.PREFILL_AND_HANDOFF, length, list(map(sum, samples)), problems)


PARTS = {"ttft": ttft, "decode": decode, "throughput": throughput, "handoff": handoff}
