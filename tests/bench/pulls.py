"""Pool to pool over loopback TCP, beside NIXL, Mooncake and a bare socket."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from kvd.bench import baselines, launch

from .report import Row, in_turns
from .workloads import GIB, POOL, Blocks

UCX = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "UCX_MODULES": "^ib"}
UCX |= {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
SETTINGS = {
    "NIXL": [
        UCX,
        UCX | {"UCX_RNDV_SCHEME": "am"},
        UCX | {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"},
        UCX | {"UCX_TCP_TX_SEG_SIZE": "4M", "UCX_TCP_RX_SEG_SIZE": "4M"},
    ],
    "Mooncake": [
        {
            "MC_TCP_ENABLE_CONNECTION_POOL": "1",
            "MC_TCP_SLICE_SIZE": str(kib << 10),
            "MC_TCP_LANES_PER_PEER": str(lanes),
        }
        for kib in (64, 512, 2048)
        for lanes in (1, 4)
    ],
}


def best_settings(kind):
    """They differ from machine to machine, so each is tried."""

    def trial(variables):
        with ExitStack() as stack:
            pull = rival(stack, kind, variables)
            result = median(pull() for _ in range(5))
        print(f"{kind}: {result:.2f} GB/s with {variables}", file=sys.stderr)
        return result

    return max(SETTINGS[kind], key=trial)


def rival(stack, kind, variables):
    """Its processes are stopped between its turns, since they may poll."""
    log = stack.enter_context((stack.enter_context(launch.scratch()) / "log").open("w+"))
    ends = []
    for role in ("source", "puller"):
        command = [sys.executable, "-m", "bench.transports", kind, role]
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": log,
            "text": True,
            "bufsize": 1,
        }
        ends.append(
            stack.enter_context(subprocess.Popen(command, env=os.environ | variables, **pipes))
        )
        stack.callback(ends[-1].kill)
    ends[1].stdin.write(ends[0].stdout.readline())

    def pull():
        for end in ends:
            end.send_signal(signal.SIGCONT)
        ends[1].stdin.write("\n")
        result = ends[1].stdout.readline()
        assert result, (log.seek(0), log.read())
        for end in ends:
            end.send_signal(signal.SIGSTOP)
        return float(result)

    pull()
    return pull


def rows(rounds):
    best = {kind: best_settings(kind) for kind in SETTINGS}
    with ExitStack() as stack:
        large, small = (
            Blocks(each, *stack.enter_context(launch.two_daemons(POOL)))
            for each in (64 << 10, 4 << 10)
        )
        encrypted = Blocks(64 << 10, *stack.enter_context(launch.two_daemons(POOL, "--encrypt")))
        far_end, plain = stack.enter_context(baselines.far_end(GIB)), baselines.pool_like(GIB)
        samples = in_turns(
            5 * rounds // 3,
            large=large.pull,
            small=small.pull,
            encrypted=encrypted.pull,
            nixl=rival(stack, "NIXL", best["NIXL"]),
            mooncake=rival(stack, "Mooncake", best["Mooncake"]),
            tcp=lambda: GIB / far_end.tcp_seconds(plain) / 1e9,
        )
    for name, key, target in [
        ("NIXL", "nixl", 1.0),
        ("Mooncake", "mooncake", 1.2),
        ("raw TCP", "tcp", 1.3),
    ]:
        yield Row("Pull, 2 MiB entries", "GB/s", samples["large"], name, samples[key], target)
    yield Row(
        "Pull, 128 KiB entries", "GB/s", samples["small"], "2 MiB entries", samples["large"], 0.7
    )
    yield Row("Pull, encrypted", "GB/s", samples["encrypted"], "unencrypted", samples["large"])
