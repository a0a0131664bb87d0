"""The arguments of every benchmark that starts its servers from a `Setup`."""

import shlex
import sys


def parse_with_server_flags(parser):
    """`parser` has `--rounds` already."""
    add = parser.add_argument
    add("--engine-python", default=sys.executable, help="has vLLM; this Python runs the daemons")
    add("--vllm-flags", type=shlex.split, default=[], help="for every `vllm serve`")
    add("--kvd-flags", type=shlex.split, default=[], help="for every `kvd serve`")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a spread needs at least two rounds")
    return arguments
