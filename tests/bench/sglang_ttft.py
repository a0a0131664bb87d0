"""SGLang's TTFT on a hit in kvd, beside a hit in its own radix cache and a recompute."""

import argparse
import os
import random
import re

from kvd.bench import launch, sglang_server

from .report import HEAD, Row, figure, in_turns, line

POOL = 2 << 30
# glibc adapts these to what a process has freed, which would make one server faster than the other.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class Requests:
    """Each kind of request gives its TTFT. Both kinds of hit leave one token to compute."""

    def __init__(self, linked, alone, tokens):
        self._linked = linked
        self._alone = alone
        self._tokens = tokens
        self._prompt = self._fresh()
        self._answer = self._alone.complete(self._prompt, 1).tokens
        self._linked.complete(self._prompt, 1)

    def kvd_hit(self):
        return self._hit(self._flushed(self._linked))

    def waits_for_kvd(self):
        """The milliseconds of each hit's lookup and load together, from the linker's log."""
        pattern = rf"host={self._tokens} .* lookup_ms=(\S+) load_ms=(\S+)"
        found = re.findall(pattern, self._linked.log.read_text())
        return [float(lookup) + float(load) for lookup, load in found]

    def radix_hit(self):
        self._alone.complete(self._prompt, 1)
        return self._hit(self._alone)

    def kvd_miss(self):
        return self._milliseconds(self._flushed(self._linked).complete(self._fresh(), 1), 0)

    def recompute(self):
        return self._milliseconds(self._flushed(self._alone).complete(self._fresh(), 1), 0)

    def _hit(self, server):
        completion = server.complete(self._prompt, 1)
        assert completion.tokens == self._answer
        return self._milliseconds(completion, self._tokens)

    def _fresh(self):
        return [random.randrange(100, 40_000) for _ in range(self._tokens + 1)]

    def _flushed(self, server):
        server.post("/flush_cache?timeout=60")
        return server

    def _milliseconds(self, completion, cached_tokens):
        assert completion.cached_tokens == cached_tokens, completion.cached_tokens
        return 1000 * completion.first_token_seconds


def main():
    parser = argparse.ArgumentParser(prog="bench.sglang_ttft", description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--page-size", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ.update(ALLOCATOR)
    flag = f"--page-size={arguments.page_size}"
    with (
        launch.scratch() as directory,
        launch.daemon(directory / "kvd", POOL),
        sglang_server.launch(
            sglang_server.linker(directory / "kvd", log_requests=True), directory / "a", flag
        ) as linked,
        sglang_server.launch({}, directory / "b", flag) as alone,
    ):
        linked.wait()
        alone.wait()
        requests = Requests(linked, alone, arguments.tokens)
        # A recompute takes seconds, and would leave the hits after it with cold CPU caches.
        hits = in_turns(3 * arguments.rounds, kvd=requests.kvd_hit, radix=requests.radix_hit)
        waits = requests.waits_for_kvd()[1:]
        misses = in_turns(arguments.rounds, kvd=requests.kvd_miss, alone=requests.recompute)
    hit = f"TTFT on a hit of {arguments.tokens:,} tokens"
    rows = [
        Row(hit, "ms", hits["kvd"], "SGLang's radix cache", hits["radix"]),
        Row(hit, "ms", hits["kvd"], "a recompute", misses["alone"]),
        Row("TTFT on a miss", "ms", misses["kvd"], "SGLang alone", misses["alone"]),
    ]
    print(HEAD, *map(line, rows), sep="\n")
    print(f"A hit's lookup and load took {figure(waits, 'ms')} together.")


if __name__ == "__main__":
    main()
