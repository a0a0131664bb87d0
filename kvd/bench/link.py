"""`kvd bench --peer`: measures the link between two running daemons."""

import json
from pathlib import Path
from statistics import median

from kvd.config.units import format_size
from kvd_client import Client

_ROUND_TIMEOUT = 3600.0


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
    nbytes = blocks * layers * row_bytes
    with Client(run_dir, operator=True) as client:
        # The first transfer makes UCX connect, so it is not counted.
        client.measure(peer, 1).result(_ROUND_TIMEOUT)
        results = [client.measure(peer, nbytes).result(_ROUND_TIMEOUT) for _ in range(rounds)]
    rates = [result["bytes"] / result["seconds"] / 1e9 for result in results]
    round_trip_us = 1e6 * median(result["round_trip"] for result in results)
    last = results[-1]
    if as_json:
        report = {
            "peer": peer,
            "transport": last["transport"],
            "bytes": last["bytes"],
            "GB/s": median(rates),
            "GB/s_range": [min(rates), max(rates)],
            "round_trip_us": round_trip_us,
        }
        print(json.dumps(report, indent=2))
        return
    print(
        f"From {peer} over {last['transport']}: "
        f"{rounds} rounds of {format_size(last['bytes'])}, checksums verified."
    )
    print(f"  transfer    {median(rates):.2f} GB/s ({min(rates):.2f}-{max(rates):.2f})")
    print(f"  round trip  {round_trip_us:.0f} us on the control connection")
