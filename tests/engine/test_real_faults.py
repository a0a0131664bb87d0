"""A real vLLM server under steady requests, while its daemon is killed, restarted and frozen."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import models
from support.daemons import until
from support.made_up import tokens
from support.relay import Relay

from kvd.bench import vllm_server

PROMPTS = [tokens(seed, 700) for seed in range(6)]
# 20 blocks, so that a prompt has left vLLM's own cache by its next turn, and kvd must load it.
FLAGS = "--skip-tokenizer-init", "--max-model-len=1024", "--num-gpu-blocks-override=21"


class Traffic:
    def __init__(self, server):
        self.server, self.stop, self.hits = server, threading.Event(), []
        self.right = [server.complete(each, ignore_eos=True).tokens for each in PROMPTS]

    def ask(self, number):
        answer = self.server.complete(
            PROMPTS[number], ignore_eos=True
        )  # raises unless the status is 200
        assert answer.tokens == self.right[number]
        return answer.cached_tokens

    def run(self):
        for number in itertools.cycle(range(len(PROMPTS))):
            if self.stop.is_set():
                return
            self.hits.append(self.ask(number))


@pytest.mark.timeout(600)
def test_every_request_is_answered_rightly_and_hits_come_back(daemons, tmp_path):
    model = models.make("llama", tmp_path / "model")
    daemon = daemons.start(f"--pool-file={tmp_path / 'pool'}", pool="64MiB")
    daemon.stop()
    with (
        Relay(daemon) as relay,
        vllm_server.launch(
            vllm_server.connector(relay.run_dir, copy_timeout=2),
            tmp_path / "log",
            *FLAGS,
            model=model,
        ) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        server.wait()
        traffic = Traffic(server)
        assert f"no kvd daemon answers at {relay.run_dir}" in server.log.read_text()
        running = thread.submit(traffic.run)

        def after(requests, loads):
            """Waits for that many more answers, until the last `loads` of them were hits."""
            goal = len(traffic.hits) + requests
            until(
                lambda: (
                    running.done()
                    or (len(traffic.hits) >= goal and all(traffic.hits[::-1][:loads]))
                ),
                120,
            )
            assert not running.done(), running.result()

        def catch_a_load():
            relay.delay.add("load")
            relay.seen.clear()
            until(lambda: "load" in relay.seen)
            daemon.freeze()
            relay.delay.clear()

        try:
            daemon.start()
            after(6, loads=6)
            catch_a_load()
            daemon.kill()
            after(6, loads=0)
            daemon.start()
            after(6, loads=6)
            assert daemon.counter("stored_blocks") == 0  # they came from the pool file
            catch_a_load()
            after(8, loads=0)
            assert "the daemon missed its deadline" in server.log.read_text()
            daemon.thaw()  # and now it writes into the blocks of that load
            after(12, loads=6)
        finally:
            traffic.stop.set()
        running.result()
        daemon.kill()
        assert [traffic.ask(0), traffic.ask(0)][1] == 640  # from vLLM's own cache
        # vLLM logs tracebacks of its own: for an optional module that is absent, and as it warms up
        # with no tokenizer.
        log = server.log.read_text()
        assert log.count("Traceback") == len(
            re.findall("Chat template warmup failed|Module torchcodec", log)
        )
        assert not re.search(r'File ".*kvd_client|EngineDeadError', log)
