"""Names, interfaces, and the address at which peers reach this daemon."""

import asyncio
import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import StartError
from ..settings import Settings
from ..units import Address


def is_literal(address: Address) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(address.host))
    return False


async def resolve(address: Address, like: str = "") -> list[Address]:
    """Of a name with both families, those of the host `like`, or else IPv4. Raises OSError."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    hosts = sorted({str(each[4][0]) for each in found})
    alike = [host for host in hosts if (":" in host) == (":" in like)]
    return [Address(host, address.port) for host in alike or hosts]


async def own_addresses(settings: Settings, listen: Address) -> tuple[Address, str]:
    """What to bind, and the IP address to advertise."""
    try:
        listen = (await resolve(listen))[0]
    except OSError as error:
        raise cannot_listen(listen, error) from None
    is_wildcard = ipaddress.ip_address(listen.host).is_unspecified
    if not settings.advertise:
        return listen, _default_host(listen) if is_wildcard else listen.host
    fix = "give the IP address at which peers reach this machine; UCX cannot cross a NAT"
    try:
        host = (await resolve(Address(settings.advertise, 0), listen.host))[0].host
    except OSError as error:
        raise StartError(
            f"--advertise {settings.advertise} does not resolve ({error}); {fix}"
        ) from None
    if not interface_of(host):
        raise StartError(f"--advertise {host} is on no interface here; {fix}")
    if not (host == listen.host or (is_wildcard and (":" in listen.host or ":" not in host))):
        raise StartError(
            f"--listen {listen} does not cover --advertise {host}; listen on that, or on [::]"
        )
    return listen, host


def interface_of(host: str) -> str | None:
    if ipaddress.ip_address(host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return name.partition(":")[0]  # an alias is named like eth0:1
    return None


def cannot_listen(listen: Address, error: Exception) -> StartError:
    return StartError(
        f"cannot listen on {listen} ({error}); give --listen an address of this machine and a free port"
    )


def _default_host(listen: Address) -> str:
    """The machine's only address, or that of the interface with the default route."""
    up = {name for name, each in psutil.net_if_stats().items() if each.isup}
    for family in (socket.AF_INET6, socket.AF_INET) if ":" in listen.host else (socket.AF_INET,):
        hosts = [
            (name, each.address)
            for name, addresses in psutil.net_if_addrs().items()
            for each in addresses
            if name in up and each.family == family and _is_routable(each.address)
        ]
        routed = _default_interfaces(family)
        if chosen := hosts if len(hosts) == 1 else [each for each in hosts if each[0] in routed]:
            return chosen[0][1]
        if hosts:
            choices = ", ".join(host for _, host in hosts)
            raise StartError(
                f"--listen {listen} needs --advertise, with the one that peers reach of {choices}"
            )
    return "::1" if ":" in listen.host else "127.0.0.1"


def _is_routable(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_link_local)


def _default_interfaces(family: int) -> set[str]:
    name, interface, mask = ("ipv6_route", 9, 1) if family == socket.AF_INET6 else ("route", 0, 7)
    rows = [line.split() for line in Path("/proc/net", name).read_text().splitlines()]
    return {row[interface] for row in rows if not row[mask].strip("0")}
