"""Captures a pull between two daemons that get this script's arguments as their flags.

It reads every packet on the loopback interface, so run it in a network namespace of its own.
"""

import json
import socket
import subprocess
import sys
import threading

from support.daemons import Daemons
from support.ranks import LAYOUT, Rank, content, prompt

EVERY_PROTOCOL = socket.htons(3)


def capture(tap, packets, is_over):
    while True:
        try:
            packets.append(tap.recv(1 << 17))
        except TimeoutError:
            if is_over.is_set():
                return


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    hashes = prompt("secret", 32)
    packets = []
    is_over = threading.Event()
    with Daemons(show_logs=False) as daemons:
        holder = daemons.member(flags=sys.argv[1:])
        puller = daemons.member(holder, flags=sys.argv[1:])
        tap = daemons.enter_context(
            socket.socket(socket.AF_PACKET, socket.SOCK_RAW, EVERY_PROTOCOL)
        )
        tap.settimeout(0.1)
        thread = threading.Thread(target=capture, args=(tap, packets, is_over), daemon=True)
        thread.start()
        daemons.enter_context(Rank(holder)).store(hashes)
        reader = daemons.enter_context(Rank(puller))
        for end in range(1, len(hashes) + 1):  # a block at a time, so that the tap keeps up
            assert reader.fetch(hashes[:end]) == end
        is_over.set()
        thread.join()
    traffic = b"".join(packets)
    samples = [content(block_hash, LAYOUT)[0, 0, :32].tobytes() for block_hash in hashes]
    has_blocks = any(sample in traffic for sample in samples)
    print(json.dumps({"bytes": len(traffic), "has_blocks": has_blocks}))


if __name__ == "__main__":
    main()
