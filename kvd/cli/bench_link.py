"""`kvd bench --peer`: the link between two running daemons."""

import json
from pathlib import Path
from statistics import median

from kvd_client import Client

from ..units import format_size

_LONGEST_ROUND = 3600.0


def run(
    run_dir: Path,
    peer: str,
    blocks: int,
    layers: int,
    row_bytes: int,
    rounds: int,
    *,
    as_json: bool,
) -> None:
    with Client(run_dir, operator=True) as client:
        client.measure(peer, 1).result(_LONGEST_ROUND)  # UCX connects
        results = [
            client.measure(peer, blocks * layers * row_bytes).result(_LONGEST_ROUND)
            for _ in range(rounds)
        ]
    rates, last = [each["bytes"] / each["seconds"] / 1e9 for each in results], results[-1]
    round_trip = 1e6 * median(each["round_trip"] for each in results)
    if as_json:
        rate = {
            "GB/s": median(rates),
            "GB/s_range": [min(rates), max(rates)],
            "round_trip_us": round_trip,
        }
        print(
            json.dumps(
                {"peer": peer, "transport": last["transport"], "bytes": last["bytes"]} | rate,
                indent=2,
            )
        )
        return
    print(
        f"From {peer} over {last['transport']}: {rounds} rounds of {format_size(last['bytes'])}, checksums verified."
    )
    print(f"  transfer    {median(rates):.2f} GB/s ({min(rates):.2f}-{max(rates):.2f})")
    print(f"  round trip  {round_trip:.0f} us on the control connection")
