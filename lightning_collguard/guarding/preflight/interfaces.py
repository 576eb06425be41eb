"""Lists this host's network interfaces, and predicts which of them NCCL or gloo will use."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from lightning_collguard.guarding.preflight.sockets import LOCALHOST

Addresses = Mapping[str, list[str]]
"""Each interface's addresses, IPv4 first."""

_NCCL_DEFAULT_RULES = ("ib", "^docker,lo,virbr", "docker", "lo")
"""What NCCL tries, in order, when ``NCCL_SOCKET_IFNAME`` is unset."""
_ANY_PORT = 9


class Interface(NamedTuple):
    """Names the interface that a backend would use. Both fields are empty if it would find none."""

    name: str = ""
    address: str = ""


def addresses_by_interface() -> Addresses:
    """Return the addresses of the interfaces that are up."""
    stats = psutil.net_if_stats()
    found = {}
    for name, entries in psutil.net_if_addrs().items():
        ipv4 = [entry.address for entry in entries if entry.family == socket.AF_INET]
        ipv6 = [entry.address for entry in entries if entry.family == socket.AF_INET6]
        is_up = name not in stats or stats[name].isup or "up" in stats[name].flags.split(",")
        if is_up and (ipv4 or ipv6):
            found[name] = ipv4 + ipv6
    return found


def own_addresses() -> set[str]:
    """Return all of this host's addresses."""
    return {address for addresses in addresses_by_interface().values() for address in addresses}


def pick_for_nccl(addresses: Addresses, wanted: str) -> Interface:
    """Apply NCCL's rule to ``wanted``: a list of prefixes, with ``^`` to exclude them and ``=`` for exact names."""
    for rule in [wanted] if wanted else _NCCL_DEFAULT_RULES:
        exclude = rule.startswith("^")
        exact = rule.lstrip("^").startswith("=")
        names = tuple(name.partition(":")[0] for name in rule.lstrip("^=").split(",") if name)
        for interface, own in addresses.items():
            listed = interface in names if exact else interface.startswith(names)
            if listed != exclude:
                return Interface(interface, own[0])
    return Interface()


def pick_for_gloo(addresses: Addresses, wanted: str) -> Interface:
    """Apply gloo's rule: the interfaces in ``wanted``, which must all exist; else the host name's; else loopback."""
    if wanted:
        names = wanted.split(",")
        if all(name in addresses for name in names):
            return Interface(names[0], addresses[names[0]][0])
        return Interface()
    with suppress(OSError):
        for *_, socket_address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            address = str(socket_address[0])
            if interface := _interface_with(addresses, address):
                return Interface(interface, address)
    return Interface(_interface_with(addresses, LOCALHOST), LOCALHOST)


def route_to(addresses: Addresses, host: str) -> str:
    """Return the name of the interface that leads to ``host``, or ``""``."""
    with suppress(OSError, UnicodeError):
        family, *_, target = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # for UDP, this only consults the routing table, and sends nothing
            return _interface_with(addresses, probe.getsockname()[0])
    return ""


def _interface_with(addresses: Addresses, address: str) -> str:
    if address.startswith("127."):  # Debian gives the host's own name 127.0.1.1
        address = LOCALHOST
    return next((name for name, own in addresses.items() if address in own), "")
