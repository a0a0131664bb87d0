"""Resolves names, and chooses the address at which peers reach this daemon.

psutil is imported only where it is used, so that a daemon with no peers starts without it.
"""

import asyncio
import ipaddress
import socket
from pathlib import Path
from typing import NamedTuple

from kvd.config.errors import StartError
from kvd.config.settings import Settings
from kvd.config.units import Address


class OwnAddresses(NamedTuple):
    bind: Address
    advertised_host: str  # This is always an IP address, never a name.


class _InterfaceAddress(NamedTuple):
    interface: str
    host: str


class _RouteTable(NamedTuple):
    path: Path
    interface_column: int
    mask_column: int


_IPV4_ROUTES = _RouteTable(Path("/proc/net/route"), interface_column=0, mask_column=7)
_IPV6_ROUTES = _RouteTable(Path("/proc/net/ipv6_route"), interface_column=9, mask_column=1)


def is_literal(address: Address) -> bool:
    """Tell whether the host is an IP address and not a name."""
    try:
        ipaddress.ip_address(address.host)
    except ValueError:
        return False
    return True


async def resolve(address: Address, like: str = "") -> list[Address]:
    """Return the IP addresses of a name, or raise OSError.

    If the name has both IPv4 and IPv6 addresses, return only those in the family of the host
    `like`, which is IPv4 by default.
    """
    loop = asyncio.get_running_loop()
    try:
        records = await loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(str(error)) from None
    hosts = sorted({str(socket_address[0]) for *_, socket_address in records})
    same_family = [host for host in hosts if _is_ipv6(host) == _is_ipv6(like)]
    return [Address(host, address.port) for host in same_family or hosts]


async def own_addresses(settings: Settings, listen: Address) -> OwnAddresses:
    """Choose the address to bind, and the IP address to advertise to peers."""
    try:
        bind = (await resolve(listen))[0]
    except OSError as error:
        raise cannot_listen(listen, error) from None
    if settings.advertise:
        return OwnAddresses(bind, await _checked_host(settings.advertise, bind))
    if _is_wildcard(bind.host):
        return OwnAddresses(bind, _default_host(bind))
    return OwnAddresses(bind, bind.host)


def interface_of(host: str) -> str | None:
    """Return the name of the network interface that has this IP address, if any has."""
    import psutil

    if ipaddress.ip_address(host).is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return name.partition(":")[0]  # An alias has a name such as eth0:1.
    return None


def cannot_listen(listen: Address, error: Exception) -> StartError:
    return StartError(
        f"cannot listen on {listen} ({error}); "
        "give --listen an address of this machine and a free port"
    )


async def _checked_host(advertise: str, bind: Address) -> str:
    """Resolve `--advertise`, and check that the daemon can be reached there."""
    fix = "give the IP address at which peers reach this machine; UCX cannot cross a NAT"
    try:
        addresses = await resolve(Address(advertise, 0), like=bind.host)
    except OSError as error:
        raise StartError(f"--advertise {advertise} does not resolve ({error}); {fix}") from None
    host = addresses[0].host
    if not interface_of(host):
        raise StartError(f"--advertise {host} is on no interface here; {fix}")
    if not _covers(bind.host, host):
        raise StartError(
            f"--listen {bind} does not cover --advertise {host}; listen on that, or on [::]"
        )
    return host


def _covers(bound_host: str, host: str) -> bool:
    """Tell whether a socket bound to `bound_host` accepts connections to `host`."""
    if bound_host == host:
        return True
    if not _is_wildcard(bound_host):
        return False
    # The IPv6 wildcard accepts both families, and the IPv4 wildcard only its own.
    return _is_ipv6(bound_host) or not _is_ipv6(host)


def _default_host(listen: Address) -> str:
    """Return the machine's only address, or else that of the interface with the default route."""
    families = [socket.AF_INET6, socket.AF_INET] if _is_ipv6(listen.host) else [socket.AF_INET]
    for family in families:
        candidates = _routable_addresses(family)
        default_interfaces = _default_route_interfaces(family)
        if len(candidates) == 1:
            return candidates[0].host
        for candidate in candidates:
            if candidate.interface in default_interfaces:
                return candidate.host
        if candidates:
            choices = ", ".join(candidate.host for candidate in candidates)
            raise StartError(
                f"--listen {listen} needs --advertise, with the one that peers reach of {choices}"
            )
    return "::1" if _is_ipv6(listen.host) else "127.0.0.1"


def _routable_addresses(family: int) -> list[_InterfaceAddress]:
    import psutil

    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return [
        _InterfaceAddress(name, address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and address.family == family and _is_routable(address.address)
    ]


def _default_route_interfaces(family: int) -> set[str]:
    table = _IPV6_ROUTES if family == socket.AF_INET6 else _IPV4_ROUTES
    routes = [line.split() for line in table.path.read_text().splitlines()]
    # A default route is one whose mask is all zeros.
    return {
        route[table.interface_column] for route in routes if set(route[table.mask_column]) == {"0"}
    }


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _is_wildcard(host: str) -> bool:
    return ipaddress.ip_address(host).is_unspecified


def _is_routable(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_link_local)
