"""Exchange the results of the doctor's steps through the job's store, with a deadline on every call."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import suppress
from typing import TypeVar

import msgspec
import torch.distributed as dist

from lightning_collguard._internals.compat import launchers
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.guarding.preflight.connection import StoreConnection
from lightning_collguard.guarding.preflight.launch import Launch
from lightning_collguard.guarding.preflight.sockets import connection_error

T = TypeVar("T")

_PURPOSE = "doctor"
_PROBE_TIMEOUT = 2.0
_PROBE_INTERVAL = 0.25
_POLL_INTERVAL = 0.02
_CONNECT_MARGIN = 6.0
"""Seconds beyond torch's own timeout, so that its error, which says more, comes first."""
_GROUP_TIMEOUT_FACTOR = 3
"""torch's timeout in the groups' store, in steps' timeouts. The step's own deadline should come first."""


def call_with_deadline(work: Callable[[], T], timeout: float) -> T:
    """Return ``work()``, or raise what it raises, or raise ``TimeoutError`` after ``timeout`` seconds.

    Work that times out is left running on its thread, so the process must then end with ``os._exit``.
    """
    future = Worker("doctor").submit(work)
    if not wait([future], timeout).done:
        raise TimeoutError(f"no answer within {timeout:g} s")
    return future.result()


class DoctorStore:
    """One rank's connection. Every call raises ``OSError`` or ``RuntimeError`` if the store does not answer."""

    def __init__(self, launch: Launch, timeout: float) -> None:
        self._launch = launch
        self._timeout = timeout
        is_host = launch.rank == 0 and not launchers.agent_holds_store()
        if not is_host:
            self._wait_for_port()
        self._connection = call_with_deadline(
            lambda: StoreConnection(launch.address, launch.port, _PURPOSE, timeout, is_host=is_host),
            timeout + _CONNECT_MARGIN,
        )
        call_with_deadline(lambda: self._connection.begin_attempt(launch.rank), timeout)

    def store_for_groups(self) -> dist.Store:
        """Return a store for ``init_process_group``, on its own connection, since a group that hangs blocks it."""
        return self._connection.as_torch_store("groups", _GROUP_TIMEOUT_FACTOR * self._timeout)

    def post(self, step: str, value: object) -> None:
        """Publish this rank's result for ``step``, as JSON."""
        text = json.dumps(msgspec.to_builtins(value))
        call_with_deadline(lambda: self._connection.set(step, self._launch.rank, value=text), self._timeout)

    def read(self, step: str, kind: type[T], ranks: Iterable[int], timeout: float) -> dict[int, T]:
        """Wait up to ``timeout`` seconds for ``ranks`` to post a ``kind``. Return those that have, in rank order."""
        missing = set(ranks)
        deadline = time.monotonic() + timeout

        def poll() -> dict[int, T]:
            results: dict[int, T] = {}
            while True:
                for rank in sorted(missing):
                    if (data := self._connection.get(step, rank)) is not None:
                        missing.remove(rank)
                        with suppress(ValueError, msgspec.ValidationError):  # a malformed result counts as none
                            results[rank] = msgspec.convert(json.loads(data), kind, str_keys=True)
                if not missing or time.monotonic() > deadline:
                    return dict(sorted(results.items()))
                time.sleep(_POLL_INTERVAL)

        return call_with_deadline(poll, timeout + self._timeout)

    def _wait_for_port(self) -> None:
        launch = self._launch
        deadline = time.monotonic() + self._timeout
        while error := connection_error(launch.address, launch.port, min(self._timeout, _PROBE_TIMEOUT)):
            if time.monotonic() > deadline:
                raise ConnectionError(error)
            time.sleep(_PROBE_INTERVAL)
