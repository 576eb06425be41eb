"""Whether the job's hosts reach each other at the addresses that the backend would use."""

from __future__ import annotations

import socket
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from lightning_collguard.diagnosis.environment import Finding, HostInfo, interface_fix, is_loopback, where
from lightning_collguard.preflight.host_info import own_addresses
from lightning_collguard.utils.text import sentence

_MOST_PEERS = 16


def listen(address: str) -> int:
    """Accept connections until the process ends, and return the port."""
    family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    server = socket.create_server(place, family=family)  # type: ignore[arg-type]

    def serve() -> None:
        with suppress(OSError):
            while True:
                server.accept()[0].close()

    threading.Thread(target=serve, daemon=True).start()
    return int(server.getsockname()[1])


def plan(job: Sequence[HostInfo], ports: Mapping[int, int]) -> dict[int, list[tuple[int, str, int]]]:
    """Whom each host's first rank calls: every other host, or in a large job the next ones in a ring."""
    firsts = list({info.host_key: info for info in reversed(job) if ports.get(info.rank)}.values())[::-1]
    return {
        info.rank: [
            (peer.rank, peer.address, ports[peer.rank]) for peer in (firsts[index + 1 :] + firsts[:index])[:_MOST_PEERS]
        ]
        for index, info in enumerate(firsts)
    }


def call(peers: Sequence[Sequence[object]], seconds: float) -> list[tuple[int, str]]:
    """The peers that cannot be reached, each with the reason."""
    local = own_addresses()

    def attempt(peer: Sequence[object]) -> str:
        address, port = str(peer[1]), int(str(peer[2]))
        if address in local or is_loopback(address):  # a call would go to this host, and to some other program's port
            return "that address is also this host's own"
        try:
            socket.create_connection((address, port), seconds).close()
        except OSError as error:
            return error.strerror or str(error)
        return ""

    with ThreadPoolExecutor(_MOST_PEERS) as pool:
        return [(int(str(peer[0])), why) for peer, why in zip(peers, pool.map(attempt, peers), strict=True) if why]


def judge(job: Sequence[HostInfo], failures: Mapping[int, Sequence[Sequence[object]]]) -> Iterator[Finding]:
    callers: dict[tuple[int, str], list[HostInfo]] = defaultdict(list)
    for rank, failed in failures.items():
        for peer, why in failed:
            callers[int(str(peer)), str(why)].append(job[rank])
    for (peer, why), ranks in sorted(callers.items(), key=lambda item: -len(item[1]))[:8]:
        target = job[peer]
        problem = (
            f"{sentence(where(ranks))} cannot reach rank {peer} on {target.host} at "
            f"{target.address}, interface {target.interface}: {why}."
        )
        fix = (
            f"{interface_fix(job, target)} If {target.interface} is the right one, allow "
            "all TCP ports between the hosts in the firewall."
        )
        yield Finding("reach", tuple(sorted({peer, *(info.rank for info in ranks)})), problem, fix)
