"""Parses the command line and runs the command.

A command that needs numpy or more imports its code only when it runs, so that `kvd status`
starts quickly.
"""

import argparse
import os
import signal
import sys
from functools import partial
from pathlib import Path

from kvd.config import parsers, settings
from kvd.config.errors import StartError
from kvd.config.units import parse_size
from kvd_client.errors import KvdError
from kvd_client.version import VERSION

from . import control
from .flags import Commands, add_json_flag, argument_type, run_dir_of


def main() -> None:
    arguments = _parser().parse_args()
    # Exiting through an exception unwinds the stack, which stops any child processes.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    # numpy would otherwise start a BLAS thread for each core, and kvd uses none of them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        arguments.run(arguments)
    except (StartError, KvdError) as error:
        sys.exit(f"kvd: {error}")
    except BrokenPipeError:  # The reader has gone, as in `kvd status | head`.
        os._exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvd", description="A KV-cache daemon for vLLM.")
    parser.add_argument("--version", action="version", version=f"kvd {VERSION}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    _add_serve(commands)
    _add_status(commands)
    _add_doctor(commands)
    control.add_commands(commands)
    _add_size(commands)
    _add_replay(commands)
    _add_demo(commands)
    _add_bench(commands)
    return parser


def _add_serve(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the daemon",
        allow_abbrev=False,
        epilog=(
            "Each flag can also be set as an environment variable (KVD_POOL_SIZE) or a TOML key "
            "(pool_size). A flag overrides a variable, and a variable overrides the file."
        ),
    )
    settings.add_flags(parser)
    parser.set_defaults(run=_serve)


def _add_status(commands: Commands) -> None:
    parser = commands.add_parser("status", help="show what the daemon holds and who uses it")
    settings.add_flags(parser, ["run_dir"])
    add_json_flag(parser)
    view = parser.add_mutually_exclusive_group()
    view.add_argument(
        "--watch", action="store_true", help="refresh every second, and show current rates"
    )
    view.add_argument(
        "--cluster", action="store_true", help="show a line for this node and for each of its peers"
    )
    parser.set_defaults(run=_status)


def _add_doctor(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this node for problems; takes the same settings as `serve`",
        allow_abbrev=False,
    )
    settings.add_flags(parser)
    parser.set_defaults(run=_doctor)


def _add_size(commands: Commands) -> None:
    parser = commands.add_parser(
        "size", help="show a model's bytes a token, and the pool and disk for its sessions"
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a model's directory, its config.json, or its name on the Hugging Face Hub",
    )
    parser.add_argument(
        "--sessions",
        type=_count,
        default=100,
        help="number of sessions that one node should keep (default: 100)",
    )
    parser.add_argument(
        "--tokens", type=_count, default=32768, help="length of a session (default: 32768)"
    )
    parser.add_argument(
        "--active",
        type=_count,
        metavar="SESSIONS",
        help="how many of them to keep in memory if there is a disk tier (default: a tenth)",
    )
    parser.add_argument(
        "--kv-cache-dtype",
        choices=["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"],
        default="auto",
        help="as you give it to vLLM (default: what vLLM chooses for the model)",
    )
    parser.add_argument(
        "--gpu",
        choices=["ampere", "hopper", "blackwell"],
        default="hopper",
        help="the GPUs' generation, which matters for DeepSeek and GLM (default: hopper)",
    )
    add_json_flag(parser)
    parser.set_defaults(run=_size_model)


def _add_replay(commands: Commands) -> None:
    parser = commands.add_parser(
        "replay", help="replay a trace, and show its hit rate at several pool sizes"
    )
    parser.add_argument(
        "trace", type=Path, metavar="TRACE", help="a JSON Lines file in Mooncake's trace format"
    )
    parser.add_argument(
        "--capacity",
        type=_count,
        nargs="+",
        action="extend",
        metavar="BLOCKS",
        help="pool sizes to try, in blocks (default: chosen from the trace)",
    )
    parser.add_argument(
        "--block-tokens",
        type=_count,
        default=512,
        help="number of tokens that each hash id stands for (default: 512)",
    )
    parser.add_argument(
        "--nodes",
        type=_count,
        default=1,
        help="route requests at random to this many nodes that pull from each other (default: 1)",
    )
    add_json_flag(parser)
    parser.set_defaults(run=_replay)


def _add_demo(commands: Commands) -> None:
    parser = commands.add_parser(
        "demo", help="move blocks between two daemons, and check every byte"
    )
    engines = parser.add_mutually_exclusive_group()
    engines.add_argument("--vllm", action="store_true", help="use two real vLLM servers on the CPU")
    engines.add_argument(
        "--sglang", action="store_true", help="use two real SGLang servers instead"
    )
    parser.set_defaults(run=_demo)


def _add_bench(commands: Commands) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure store, load, lookup, peer pull, tiers and restart against their baselines",
    )
    settings.add_flags(parser, ["run_dir"])
    parser.add_argument(
        "--peer",
        metavar="HOST:PORT",
        help="measure only the link from this peer to the daemon that runs on this node",
    )
    parser.add_argument(
        "--device",
        choices=["host", "cuda"],
        default="host",
        help="where the engine keeps its KV cache (default: host)",
    )
    parser.add_argument(
        "--blocks", type=_count, default=512, help="blocks per request (default: 512)"
    )
    parser.add_argument("--layers", type=_count, default=32, help="layers per block (default: 32)")
    parser.add_argument(
        "--row-size",
        type=_size,
        default="64KiB",
        help="size of one layer of one block (default: 64KiB)",
    )
    parser.add_argument(
        "--rounds",
        type=_count,
        default=7,
        help="number of rounds; the median is reported (default: 7)",
    )
    parser.add_argument(
        "--entries",
        type=_count,
        default=100_000,
        help="number of entries in the pool when measuring a restart (default: 100000)",
    )
    parser.add_argument(
        "--disk-dir",
        type=_directory,
        default="/var/tmp",
        help="directory in which to measure the disk tier (default: /var/tmp)",
    )
    parser.add_argument(
        "--shared-store",
        type=argument_type(parsers.store_address),
        metavar="URL",
        help="measure the shared store in a new folder under this (default: in --disk-dir)",
    )
    add_json_flag(parser)
    parser.set_defaults(run=_bench)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("write a whole number above zero")
    return int(text)


def _directory(text: str) -> Path:
    if not (os.path.isdir(text) and os.access(text, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a writable directory")
    return Path(text)


def _size(text: str) -> int:
    return _count(str(argument_type(parse_size)(text)))


def _serve(arguments: argparse.Namespace) -> None:
    # SIGHUP asks for a reload. Hold it back until the daemon is ready to handle one.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    load_settings = partial(settings.load, vars(arguments), os.environ)
    # Report bad settings before the slow import.
    initial_settings = load_settings()
    from kvd.daemon.serve import serve

    serve(initial_settings, load_settings)


def _doctor(arguments: argparse.Namespace) -> None:
    from .doctor import run

    run(settings.load(vars(arguments), os.environ))


def _status(arguments: argparse.Namespace) -> None:
    run_dir = run_dir_of(arguments)
    if arguments.watch:
        from .watch import watch

        watch(run_dir, as_json=arguments.json)
    elif arguments.cluster:
        from . import cluster

        cluster.show(run_dir, as_json=arguments.json)
    else:
        from .status import show

        show(run_dir, as_json=arguments.json)


def _size_model(arguments: argparse.Namespace) -> None:
    from kvd.sizing.footprint import Gpu

    from .size import show

    show(
        arguments.model,
        sessions=arguments.sessions,
        active=arguments.active,
        tokens=arguments.tokens,
        dtype=arguments.kv_cache_dtype,
        gpu=Gpu(arguments.gpu),
        as_json=arguments.json,
    )


def _replay(arguments: argparse.Namespace) -> None:
    from kvd.bench.replay import run

    run(
        arguments.trace,
        arguments.capacity,
        arguments.block_tokens,
        as_json=arguments.json,
        nodes=arguments.nodes,
    )


def _demo(arguments: argparse.Namespace) -> None:
    from kvd.bench import demo, demo_engines

    if arguments.vllm:
        demo_engines.run_vllm()
    elif arguments.sglang:
        demo_engines.run_sglang()
    else:
        demo.run()


def _bench(arguments: argparse.Namespace) -> None:
    common = {
        "blocks": arguments.blocks,
        "layers": arguments.layers,
        "row_bytes": arguments.row_size,
        "rounds": arguments.rounds,
        "as_json": arguments.json,
    }
    if arguments.peer:
        from kvd.bench import link

        link.run(run_dir_of(arguments), arguments.peer, **common)
    elif arguments.device == "host":
        from kvd.bench import host

        host.run(
            entries=arguments.entries,
            disk_dir=arguments.disk_dir,
            shared_store=arguments.shared_store,
            **common,
        )
    else:
        try:
            from kvd.bench import cuda
        except ImportError as error:
            raise StartError(f"--device cuda needs kvd's cu12 or cu13 extra ({error})") from None
        cuda.run(**common)
