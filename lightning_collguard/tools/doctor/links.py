"""Check that the job's hosts reach each other over TCP, at the addresses that the backend would use."""

from __future__ import annotations

import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from lightning_collguard._internals.utils.text import sentence
from lightning_collguard.diagnosis.environment import HostInfo, SetupFault, interface_fix, is_loopback, ranks_and_hosts
from lightning_collguard.guarding.preflight.interfaces import own_addresses
from lightning_collguard.guarding.preflight.sockets import connection_error

_MAX_PEERS = 16
_MAX_FINDINGS = 8


class Peer(NamedTuple):
    """A rank on another host, and where it listens."""

    rank: int
    address: str
    port: int


class LinkFailure(NamedTuple):
    """A peer that could not be reached."""

    rank: int
    reason: str


def listen(address: str) -> int:
    """Accept connections on ``address`` until the process ends, and return the port."""
    family, *_, socket_address = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    server = socket.create_server(socket_address, family=family)  # type: ignore[arg-type]

    def serve() -> None:
        with suppress(OSError):
            while True:
                connection, _ = server.accept()
                connection.close()

    threading.Thread(target=serve, daemon=True).start()
    return int(server.getsockname()[1])


def plan(job: Sequence[HostInfo], ports: Mapping[int, int]) -> dict[int, list[Peer]]:
    """Choose the peers that each host's first rank tries: every other host, or in a large job the next in a ring."""
    several_hosts = len({info.host_key for info in job}) > 1
    by_host: dict[str, Peer] = {}
    for info in job:
        # A missing or loopback interface is already a finding of the settings.
        if info.address and ports.get(info.rank) and not (several_hosts and is_loopback(info.address)):
            by_host.setdefault(info.host_key, Peer(info.rank, info.address, ports[info.rank]))
    ring = list(by_host.values())
    return {peer.rank: (ring[index + 1 :] + ring[:index])[:_MAX_PEERS] for index, peer in enumerate(ring)}


def try_peers(peers: Sequence[Peer], timeout: float) -> list[LinkFailure]:
    """Connect to all ``peers`` at once, and return those that cannot be reached."""
    own = own_addresses()

    def attempt(peer: Peer) -> str | None:
        if peer.address in own or is_loopback(peer.address):
            # Connecting would reach some other program's port on this host.
            return "the connecting host has that address too"
        return connection_error(peer.address, peer.port, timeout)

    with ThreadPoolExecutor(_MAX_PEERS) as pool:
        reasons = list(pool.map(attempt, peers))
    return [LinkFailure(peer.rank, reason) for peer, reason in zip(peers, reasons, strict=True) if reason]


def findings(job: Sequence[HostInfo], failures: Mapping[int, Sequence[LinkFailure]]) -> Iterator[SetupFault]:
    """Turn each rank's ``failures`` into one finding per peer and reason, the most widespread first."""
    callers_by_failure: dict[LinkFailure, list[HostInfo]] = defaultdict(list)
    for rank, own_failures in failures.items():
        for failure in own_failures:
            callers_by_failure[failure].append(job[rank])
    for failure, callers in sorted(callers_by_failure.items(), key=lambda item: -len(item[1]))[:_MAX_FINDINGS]:
        target = job[failure.rank]
        problem = (
            f"{sentence(ranks_and_hosts(callers))} cannot reach rank {failure.rank} on {target.host} at "
            f"{target.address}, interface {target.interface}: {failure.reason}."
        )
        fix = (
            f"{interface_fix(job, target)} If {target.interface} is the right one, allow "
            "all TCP ports between the hosts in the firewall."
        )
        yield SetupFault("reach", tuple(sorted({failure.rank, *(info.rank for info in callers)})), problem, fix)
