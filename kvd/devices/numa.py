"""Finds the CPUs that are local to each NUMA node and PCI device."""

import os
from pathlib import Path

_SYS = Path("/sys")


def nodes(sys: Path = _SYS) -> list[set[int]]:
    """Return the CPUs that this process may use on each NUMA node.

    If the topology is unknown, return one empty set, which `run_on` takes as no restriction.
    """
    cpulists = sorted(sys.glob("devices/system/node/node[0-9]*/cpulist"))
    cpus_by_node = [_allowed_cpus(cpulist) for cpulist in cpulists]
    return [cpus for cpus in cpus_by_node if cpus] or [set()]


def near(pci_address: str, sys: Path = _SYS) -> set[int]:
    """Return the CPUs that this process may use and that are local to a PCI device."""
    domain, _, rest = pci_address.lower().partition(":")
    return _allowed_cpus(sys / f"bus/pci/devices/{int(domain, 16):04x}:{rest}/local_cpulist")


def run_on(cpus: set[int]) -> None:
    """Restrict the calling thread to `cpus`, unless the set is empty."""
    if cpus:
        os.sched_setaffinity(0, cpus)


def _allowed_cpus(cpulist: Path) -> set[int]:
    """Read a list such as `0-3,8`, and keep the CPUs on which this process may run."""
    try:
        text = cpulist.read_text().strip()
    except OSError:
        return set()
    listed: set[int] = set()
    for part in text.split(","):
        if part:
            first, _, last = part.partition("-")
            listed.update(range(int(first), int(last or first) + 1))
    return listed & os.sched_getaffinity(os.getpid())
