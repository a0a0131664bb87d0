"""Parses the command line. Each command imports its own code, so that `kvd status` starts quickly."""

import argparse
import os
import signal
import sys
from functools import partial
from pathlib import Path

from kvd_client.errors import KvdError
from kvd_client.version import VERSION

from .. import settings
from ..errors import StartError
from ..units import parse_size


def main() -> None:
    arguments = _parser().parse_args()
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM)
    )  # so that children are stopped
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # numpy would start a thread a core, for nothing
    try:
        arguments.run(arguments)
    except (StartError, KvdError) as error:
        sys.exit(f"kvd: {error}")
    except BrokenPipeError:  # as under `head`
        os._exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvd", description="A KV-cache daemon for vLLM.")
    parser.add_argument("--version", action="version", version=f"kvd {VERSION}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="run the daemon",
        allow_abbrev=False,
        epilog="Each flag is also a variable (KVD_POOL_SIZE) and a TOML key (pool_size), in that order of priority.",
    )
    settings.add_flags(serve)
    serve.set_defaults(run=_serve)

    status = commands.add_parser("status", help="show what the daemon holds and who uses it")
    settings.add_flags(status, ["run_dir"])
    status.add_argument("--json", action="store_true", help="print JSON")
    status.add_argument("--watch", action="store_true", help="show it each second, with rates")
    status.set_defaults(run=_status)

    doctor = commands.add_parser(
        "doctor", help="check this node, with the settings of `serve`", allow_abbrev=False
    )
    settings.add_flags(doctor)
    doctor.set_defaults(run=_doctor)

    for name, paused, meaning in [
        ("pause", True, "stop all loads and stores"),
        ("resume", False, "start them again"),
    ]:
        settings.add_flags(switch := commands.add_parser(name, help=meaning), ["run_dir"])
        switch.set_defaults(run=_pause, paused=paused)

    purge = commands.add_parser(
        "purge", help="empty a running daemon's cache, or remove a stopped one's files"
    )
    settings.add_flags(purge, ["run_dir", "pool_file", "disk_dir"])
    purge.add_argument(
        "--namespace", metavar="NAME", help="only this one; the start of its name will do"
    )
    purge.set_defaults(run=_purge)

    replay = commands.add_parser(
        "replay", help="show a trace's hit rate against the pool's capacity"
    )
    replay.add_argument(
        "trace", type=Path, metavar="TRACE", help="JSON Lines, in Mooncake's format"
    )
    replay.add_argument(
        "--capacity",
        type=_count,
        nargs="+",
        action="extend",
        metavar="BLOCKS",
        help="default: to suit the trace",
    )
    replay.add_argument(
        "--block-tokens", type=_count, default=512, help="tokens of a hash id (default: 512)"
    )
    replay.add_argument("--json", action="store_true", help="print JSON")
    replay.set_defaults(run=_replay)

    demo = commands.add_parser("demo", help="move blocks between two daemons, and check every byte")
    demo.add_argument("--vllm", action="store_true", help="use two real vLLM servers, on the CPU")
    demo.set_defaults(run=_demo)

    bench = commands.add_parser(
        "bench",
        help="measure store, load, lookup, peer pull, disk and restart beside their baselines",
    )
    settings.add_flags(bench, ["run_dir"])
    bench.add_argument(
        "--peer",
        metavar="HOST:PORT",
        help="measure instead the link to this node's daemon from a peer",
    )
    bench.add_argument(
        "--device", choices=["host", "cuda"], default="host", help="where the engine's memory is"
    )
    bench.add_argument("--blocks", type=_count, default=512, help="blocks a request (default: 512)")
    bench.add_argument("--layers", type=_count, default=32, help="layers a block (default: 32)")
    bench.add_argument(
        "--row-size", type=_size, default="64KiB", help="bytes a layer (default: 64KiB)"
    )
    bench.add_argument(
        "--rounds", type=_count, default=7, help="rounds to take the median of (default: 7)"
    )
    bench.add_argument(
        "--entries", type=_count, default=100_000, help="entries to restart with (default: 100000)"
    )
    bench.add_argument(
        "--disk-dir",
        type=_directory,
        default="/var/tmp",
        help="where to measure the disk (default: /var/tmp)",
    )
    bench.add_argument("--json", action="store_true", help="print JSON")
    bench.set_defaults(run=_bench)
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("write a whole number above zero")
    return int(text)


def _directory(text: str) -> Path:
    if not (os.path.isdir(text) and os.access(text, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a writable directory")
    return Path(text)


def _size(text: str) -> int:
    try:
        return _count(str(parse_size(text)))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _serve(arguments: argparse.Namespace) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # until the daemon can reload
    load = partial(settings.load, vars(arguments), os.environ)
    chosen = load()
    from ..server.daemon import serve

    serve(chosen, load)


def _doctor(arguments: argparse.Namespace) -> None:
    from .doctor import run

    run(settings.load(vars(arguments), os.environ))


def _status(arguments: argparse.Namespace) -> None:
    run_dir = settings.run_dir(vars(arguments), os.environ)
    if arguments.watch:
        from .watch import watch as show
    else:
        from .status import show
    show(run_dir, as_json=arguments.json)


def _pause(arguments: argparse.Namespace) -> None:
    from .admin import pause

    pause(settings.run_dir(vars(arguments), os.environ), arguments.paused)


def _purge(arguments: argparse.Namespace) -> None:
    from .admin import purge

    sources = vars(arguments), os.environ
    purge(
        settings.run_dir(*sources),
        settings.path("pool_file", *sources),
        settings.path("disk_dir", *sources),
        arguments.namespace,
    )


def _replay(arguments: argparse.Namespace) -> None:
    from .replay import run

    run(arguments.trace, arguments.capacity, arguments.block_tokens, as_json=arguments.json)


def _demo(arguments: argparse.Namespace) -> None:
    from . import demo, demo_vllm

    (demo_vllm if arguments.vllm else demo).run()


def _bench(arguments: argparse.Namespace) -> None:
    work = arguments.blocks, arguments.layers, arguments.row_size, arguments.rounds
    if arguments.peer:
        from . import bench_link

        bench_link.run(
            settings.run_dir(vars(arguments), os.environ),
            arguments.peer,
            *work,
            as_json=arguments.json,
        )
        return
    if arguments.device == "host":
        from . import bench

        bench.run(*work, arguments.entries, arguments.disk_dir, as_json=arguments.json)
        return
    try:
        from . import bench_cuda
    except ImportError as error:
        raise StartError(f"--device cuda needs kvd's cu12 or cu13 extra ({error})") from None
    bench_cuda.run(*work, as_json=arguments.json)
