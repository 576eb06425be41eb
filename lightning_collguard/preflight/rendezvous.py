"""Speaking up while a guarded strategy's ranks have yet to meet."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_collguard.compat import launchers, process_groups
from lightning_collguard.diagnosis import environment, errors
from lightning_collguard.preflight import host_info
from lightning_collguard.utils import threads
from lightning_collguard.utils.log import log, log_once
from lightning_collguard.utils.text import duration, name_ranks

_LONGEST_GAP = 600.0


@contextmanager
def watching(strategy: Any, warn_after: float) -> Iterator[None]:
    """Around ``setup_environment``. A rendezvous that goes well is left alone."""
    if process_groups.initialized():
        yield
        return
    over = threading.Event()
    patience = min(warn_after, (launchers.strategy_timeout(strategy) or float("inf")) / 2)
    threads.run_with_timeout("cannot check the network interface", lambda: _check_interface(strategy), 0.5)
    watcher = threads.run_in_background("cannot watch the rendezvous", lambda: _watch(strategy, patience, over))
    try:
        yield
    except Exception as error:
        errors.annotate(error)
        raise
    finally:
        over.set()
        threads.result_within(watcher, 2.0)


def reach(address: str, port: int, seconds: float) -> str | None:
    """Why the store does not answer, if it does not. torch's own client would print a page of C++ frames."""
    try:
        socket.create_connection((address, port), seconds).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _check_interface(strategy: Any) -> None:
    """These faults would keep the ranks from ever meeting, so this cannot wait for the judge."""
    if strategy.local_rank == 0:
        own, nodes = host_info.of_strategy(strategy), getattr(strategy, "num_nodes", 1)
        remote = nodes > 1 and own.route not in ("", own.interface) and environment.is_loopback(own.address)
        for finding in [
            *environment.absent_interface([own]),
            *([environment.looped_back([own], [own])] if remote else []),
        ]:
            log_once(finding.check, f"warning: {finding.problem} {finding.fix}")


def _watch(strategy: Any, patience: float, over: threading.Event) -> None:
    started, due, store = time.monotonic(), patience, None
    over.wait(min(patience / 2, 5.0))
    while not over.is_set():
        environment = strategy.cluster_environment
        address, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", 0))
        rank, world = environment.global_rank(), environment.world_size()
        trouble = None
        if store is None and address and port and not (trouble := reach(address, port, 1.0)) and not over.is_set():
            with suppress(RuntimeError):
                # With no world size, a client does not count as one of the ranks that the store is waiting for.
                store = dist.TCPStore(
                    address, port, is_master=False, timeout=timedelta(seconds=2), wait_for_workers=False
                )
                store.set(_key(rank), "")
        waited = time.monotonic() - started
        if waited >= due and not over.is_set():
            due += min(due, _LONGEST_GAP)
            prefix = f"the ranks have not met after {duration(waited)}, at {address}:{port}."
            if store is not None:
                _name_the_missing(store, rank, world, prefix)
            elif strategy.local_rank == 0 or os.environ.get("NODE_RANK", "0") == "0":
                log(
                    f"{prefix} Rank {rank} cannot reach the store there ({trouble or 'no answer'}). "
                    "Check that rank 0 has started, and MASTER_ADDR, MASTER_PORT and the firewall."
                )
        over.wait(min(patience / 4, 2.0))


def _name_the_missing(store: Any, rank: int, world: int, prefix: str) -> None:
    with suppress(RuntimeError):
        if any(store.check([_key(lower)]) for lower in range(rank)):
            return  # that rank speaks
        if missing := [other for other in range(world) if not store.check([_key(other)])]:
            log(
                f"{prefix} Still waiting for {name_ranks(missing)} of {world}. "
                "Check that every node has started, with this address and the same world size."
            )
        else:
            log(
                f"{prefix} All {world} ranks have arrived, but cannot connect to each other. "
                "`collguard doctor` checks the interfaces."
            )


def _key(rank: int) -> str:
    return f"collguard/arrived/{launchers.restart_count()}/{rank}"
