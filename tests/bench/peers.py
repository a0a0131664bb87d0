"""kvd beside NIXL, Mooncake and LMCache. `make bench-peers` runs it in a network namespace."""

import argparse
import json
import os
from pathlib import Path

from . import bookkeeping, copies, engines, lookups, pulls, report

PARTS = {
    each.__name__.rpartition(".")[2]: each.rows for each in (copies, pulls, lookups, bookkeeping)
}
PARTS |= {"hits": engines.hits_and_misses, "hand-offs": engines.hand_offs}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    parser.add_argument("--samples", type=Path, metavar="FILE.json")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a spread needs at least two rounds")
    print(
        f"Medians and quartiles of {arguments.rounds} rounds "
        f"on {len(os.sched_getaffinity(0))} CPUs\n\n{report.HEAD}"
    )
    rows = []
    for part in arguments.only:
        for row in PARTS[part](arguments.rounds):
            rows.append(row)
            print(report.line(row), flush=True)
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))
    if arguments.samples:
        arguments.samples.write_text(json.dumps([row._asdict() for row in rows]))
