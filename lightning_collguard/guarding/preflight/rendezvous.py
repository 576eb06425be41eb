"""Tells the user why a guarded strategy's ranks have not met yet, while ``init_process_group`` is still waiting."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

from lightning_collguard._internals.compat import launchers, process_groups
from lightning_collguard._internals.utils import threads
from lightning_collguard._internals.utils.log import log, log_once
from lightning_collguard._internals.utils.text import duration, name_ranks
from lightning_collguard.diagnosis import environment
from lightning_collguard.guarding.preflight import host_info
from lightning_collguard.guarding.preflight.connection import StoreConnection
from lightning_collguard.guarding.preflight.sockets import connection_error
from lightning_collguard.report import error_notes

if TYPE_CHECKING:
    from lightning_collguard.guarding.preflight.host_info import ParallelStrategy

# All in seconds.
_INTERFACE_CHECK_TIMEOUT = 0.5
_JOIN_TIMEOUT = 2.0
_MAX_FIRST_CONTACT_DELAY = 5.0
_MAX_POLL_INTERVAL = 2.0
_MAX_WARNING_INTERVAL = 600.0
_PROBE_TIMEOUT = 1.0
_STORE_TIMEOUT = 2.0


@contextmanager
def watching(strategy: object, warn_after: float) -> Iterator[None]:
    """Wrap a parallel strategy's ``setup_environment``, on every rank. A quick rendezvous is left alone.

    Once it has taken ``warn_after`` seconds, or half of the strategy's timeout, a thread logs which ranks are missing.
    """
    if process_groups.initialized():
        yield
        return
    parallel = cast("ParallelStrategy", strategy)  # the caller is a mixin, which cannot declare that
    finished = threading.Event()
    warn_after = min(warn_after, (launchers.strategy_timeout(strategy) or math.inf) / 2)
    threads.run_with_timeout(
        "cannot check the network interface", lambda: _check_interface(parallel), _INTERFACE_CHECK_TIMEOUT
    )
    watcher = threads.run_in_background("cannot watch the rendezvous", lambda: _watch(parallel, warn_after, finished))
    try:
        yield
    except Exception as error:
        error_notes.annotate(error)
        raise
    finally:
        finished.set()
        threads.result_within(watcher, _JOIN_TIMEOUT)


def _check_interface(strategy: ParallelStrategy) -> None:
    """Warn of an interface that would keep the ranks from meeting. The other start-up checks run after they have."""
    if strategy.local_rank != 0:
        return
    info = host_info.of_strategy(strategy)
    findings = list(environment.absent_interface([info]))
    store_is_remote = getattr(strategy, "num_nodes", 1) > 1 and info.route not in ("", info.interface)
    if store_is_remote and environment.is_loopback(info.address):
        findings.append(environment.loopback_finding([info], [info]))
    for finding in findings:
        log_once(finding.check, f"warning: {finding.problem} {finding.fix}")


def _watch(strategy: ParallelStrategy, warn_after: float, finished: threading.Event) -> None:
    """Mark this rank as arrived in the store, and warn at growing intervals until ``finished`` is set."""
    started = time.monotonic()
    next_warning = warn_after
    store = None
    finished.wait(min(warn_after / 2, _MAX_FIRST_CONTACT_DELAY))
    while not finished.is_set():
        # Read each time, since setup_environment sets these while this thread runs.
        cluster = strategy.cluster_environment
        assert cluster is not None
        rank, world_size = cluster.global_rank(), cluster.world_size()
        address, port = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT", 0))

        error = None
        if store is None and address and port:
            error = connection_error(address, port, _PROBE_TIMEOUT)
            if error is None and not finished.is_set():
                with suppress(RuntimeError):
                    store = StoreConnection(address, port, "arrived", _STORE_TIMEOUT)
                    store.set(rank)

        waited = time.monotonic() - started
        if waited >= next_warning and not finished.is_set():
            next_warning += min(next_warning, _MAX_WARNING_INTERVAL)
            opening = f"the ranks have not met after {duration(waited)}, at {address}:{port}."
            if store is not None:
                with suppress(RuntimeError):
                    _log_missing_ranks(store, rank, world_size, opening)
            elif strategy.local_rank == 0 or os.environ.get("NODE_RANK", "0") == "0":
                log(
                    f"{opening} Rank {rank} cannot reach the store there ({error or 'no answer'}). "
                    "Check that rank 0 has started, and MASTER_ADDR, MASTER_PORT and the firewall."
                )
        finished.wait(min(warn_after / 4, _MAX_POLL_INTERVAL))
    if store is not None and launchers.agent_holds_store():  # it keeps its keys, and a restart would believe this one
        with suppress(RuntimeError):
            store.delete(rank)


def _log_missing_ranks(store: StoreConnection, rank: int, world_size: int, opening: str) -> None:
    """Log which ranks have not arrived, if this is the lowest rank that has."""
    if any(store.has(lower) for lower in range(rank)):
        return
    if missing := [other for other in range(world_size) if not store.has(other)]:
        log(
            f"{opening} Still waiting for {name_ranks(missing)} of {world_size}. "
            "Check that every node has started, with this address and the same world size."
        )
    else:
        log(
            f"{opening} All {world_size} ranks have arrived, and are still connecting to each other. "
            "If that lasts, `collguard doctor` checks the interfaces."
        )
