"""UCX, the peers and the directory."""

import asyncio
import os
from collections.abc import Iterator
from typing import Any

from ...cluster.addresses import own_addresses, resolve
from ...cluster.secret import read_secrets
from ...cluster.store import Store
from ...cluster.transports import is_rdma
from ...cluster.tuning import rdma_devices, rdma_hardware, tune
from ...cluster.ucx import Ucx
from ...errors import StartError
from ...settings import Settings
from ...units import Address
from .findings import FAIL, OK, WARN, Finding, Status

_RDMA = "install a UCX that has RDMA, set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true, and expose /dev/infiniband"


def usable_rdma(status: Status) -> list[str]:
    return list(status["limits"]["rdma"]) if status else rdma_devices()


def check(settings: Settings, status: Status) -> Iterator[Finding]:
    if status and status["listen"]:
        yield _transports(status["ucx_devices"], status, required=status["require_rdma"])
        yield from (_peer(each, status) for each in status["peers"] if each["state"] != "self")
        if (directory := status["directory"]) and directory["state"] == "up":
            yield Finding(
                OK, "directory", f"{directory['url']} lists {directory['members']} members"
            )
        elif directory:
            yield _directory_failed(
                f"{directory['url']} is {directory['state']}: {directory['detail']}"
            )
    elif not status and settings.listen:
        yield from asyncio.run(_before_start(settings, settings.listen))
    else:
        yield Finding(OK, "peers", "none, since the daemon does not listen")


def _transports(devices: str, status: Status, *, required: bool) -> Finding:
    if usable_rdma(status):
        return Finding(OK, "ucx", f"RDMA and TCP, on {devices}")
    if required or rdma_hardware():
        return Finding(
            FAIL if required else WARN, "ucx", f"only TCP, on {devices}, and no RDMA", _RDMA
        )
    return Finding(OK, "ucx", f"TCP, on {devices}")


def _peer(peer: dict[str, Any], status: Status) -> Finding:
    address, state, transport = peer["address"], peer["state"], peer["transport"]
    if state not in ("up", "leaving", "connecting"):
        cause, _, fix = peer["detail"].rpartition("; ")
        found = f"{address} is {state.replace('_', ' ')}: {cause or fix}"
        return Finding(
            FAIL,
            "peer",
            found,
            fix if cause else "run `kvd doctor` there, and check the network between",
        )
    if transport and usable_rdma(status) and not is_rdma(transport):
        return Finding(
            WARN, "peer", f"{address} is reached over {transport}", f"on that node, {_RDMA}"
        )
    return Finding(OK, "peer", f"{address} is {state}{transport and f' over {transport}'}")


def _directory_failed(found: str) -> Finding:
    return Finding(
        FAIL, "directory", found, "check that it runs, and the address, password and certificate"
    )


async def _before_start(settings: Settings, listen: Address) -> list[Finding]:
    try:
        _, host = await own_addresses(settings, listen)
        if settings.secret_file:
            read_secrets(settings.secret_file)
        store = settings.directory and Store(settings, settings.directory, 0)
        tune(host)
        Ucx(settings.peer_timeout, require_rdma=False).stop()
    except StartError as error:
        cause, _, fix = str(error).rpartition("; ")
        return [Finding(FAIL, "cluster", cause, fix)]
    findings = [_transports(os.environ["UCX_NET_DEVICES"], None, required=settings.require_rdma)]
    for name in settings.peer:
        try:
            findings.append(
                Finding(OK, "peer", f"{name} has {len(await resolve(name, host))} addresses")
            )
        except OSError as error:
            findings.append(
                Finding(
                    FAIL, "peer", f"{name} does not resolve ({error})", "correct --peer, or the DNS"
                )
            )
    if store:
        try:
            await store.read([])
            findings.append(Finding(OK, "directory", f"{store.name} answers"))
        except OSError as error:
            findings.append(_directory_failed(f"{store.name}: {error}"))
        await store.close()
    return findings
