"""Run one rank of ``collguard doctor``.

Each step is a round: every rank does its part and posts the result, and rank 0 reads them all, reports, and posts
whether to go on. The rounds check the settings, the links between hosts, and then each dimension's collectives.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist

from lightning_collguard._internals.compat import launchers
from lightning_collguard._internals.protocol import codec
from lightning_collguard._internals.utils.worker import Worker
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.guarding.preflight import host_info
from lightning_collguard.guarding.preflight.connection import StoreConnection
from lightning_collguard.guarding.preflight.launch import Launch
from lightning_collguard.guarding.preflight.sockets import connection_error
from lightning_collguard.tools.doctor import doctor_steps, links
from lightning_collguard.tools.doctor.collective_checks import CheckResult, CollectiveCheck
from lightning_collguard.tools.doctor.doctor_steps import Step
from lightning_collguard.tools.doctor.mesh import WORLD, groups_of

T = TypeVar("T")
_LinkPlan = dict[int, list[links.Peer]]

_RESULT_MARGIN = 2.0
"""Seconds that rank 0 waits beyond a step's timeout, so that a rank whose step has timed out can still say so."""
_EXIT_TIMEOUT = 2.0
_MAX_LINK_TIMEOUT = 10.0
_CUDA_INIT_TIMEOUT_FACTOR = 3
_MAX_ERROR_CHARS = 600

_PURPOSE = "doctor"
_PROBE_TIMEOUT = 2.0
_PROBE_INTERVAL = 0.25
_POLL_INTERVAL = 0.02
_CONNECT_MARGIN = 6.0
"""Seconds beyond torch's own timeout, so that its error, which says more, comes first."""
_GROUP_TIMEOUT_FACTOR = 3
"""torch's timeout in the groups' store, in steps' timeouts. The step's own deadline should come first."""


class _RankDetails(NamedTuple):
    """What each rank posts in the first round."""

    info: HostInfo
    port: int
    """Where it listens for the check of the links; 0 if it has no address."""


class _Decision(NamedTuple):
    """What rank 0 posts at the end of a round."""

    ok: bool
    link_plan: _LinkPlan | None = None
    """The links to test. They are planned only in the first round, and only if all ranks have arrived."""


class Doctor:
    """One rank's part in the doctor. Every rank must call :meth:`run`, and then :meth:`wait_before_exit`.

    Args:
        launch: This rank's place in the job.
        backend: ``"nccl"`` or ``"gloo"``.
        mesh: The size of each dimension whose groups are to be checked, beside the world.
        timeout: Seconds that each step may take.
        on_step: Called with each step that this rank reports, as soon as it is done.
    """

    def __init__(
        self, launch: Launch, backend: str, mesh: Mapping[str, int], timeout: float, on_step: Callable[[Step], None]
    ) -> None:
        self.steps: list[Step] = []
        """The steps that this rank reports: all of them on rank 0, and elsewhere only the loss of the store."""
        self._launch = launch
        self._backend = backend
        self._timeout = timeout
        self._on_step = on_step
        self._layouts = groups_of(mesh, launch.world_size)
        self._sharded = bool(mesh)
        self._device = torch.device("cpu")
        self._store: _DoctorStore | None = None
        self._job: list[HostInfo] = []
        """Each rank's host and settings. Only rank 0 has them, from the end of the first round."""

    def run(self) -> bool:
        """Do all steps, up to the first that leaves the rest pointless. Return whether nothing serious was found."""
        try:
            self._store = _DoctorStore(self._launch, self._timeout)
            return self._run_steps(self._store)
        except (OSError, RuntimeError) as error:
            self._record(doctor_steps.store_lost(self._launch, socket.gethostname(), error))
            return False

    def wait_before_exit(self) -> None:
        """Wait briefly: rank 0 for all ranks, since it may host the store, and the others for rank 0.

        A launcher ends all ranks when one exits with an error, which would cut rank 0's report short.
        """
        if self._store is not None:
            self._store.post("done", None)
            awaited = range(self._launch.world_size) if self._launch.rank == 0 else [0]
            self._store.read("done", type(None), awaited, _EXIT_TIMEOUT)

    def _run_steps(self, store: _DoctorStore) -> bool:
        launch = self._launch
        if self._backend == "nccl":
            self._device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
            _call_with_deadline(torch.cuda.init, _CUDA_INIT_TIMEOUT_FACTOR * self._timeout)
        info = host_info.collect(launch.rank, self._backend, self._device, launch.address, sharded=self._sharded)
        arrival = _RankDetails(info, links.listen(info.address) if info.address else 0)
        settings = self._round(store, "settings", _RankDetails, arrival, self._report_settings)
        if settings.link_plan is None:
            return False

        peers = settings.link_plan.get(launch.rank, [])
        failures = links.try_peers(peers, min(self._timeout / 2, _MAX_LINK_TIMEOUT))
        network = self._round(store, "network", list[links.LinkFailure], failures, self._report_network)
        return settings.ok and network.ok and all(self._check_groups(store, name) for name in self._layouts)

    def _round(
        self, store: _DoctorStore, name: str, kind: type[T], own: T, report: Callable[[dict[int, T]], _LinkPlan | None]
    ) -> _Decision:
        """Post this rank's result, of type ``kind``, and return rank 0's decision. Only rank 0 calls ``report``."""
        store.post(name, own)
        results_timeout = self._timeout + _RESULT_MARGIN
        if self._launch.rank == 0:
            ranks = range(self._launch.world_size)
            results = store.read(name, kind, ranks, results_timeout)
            if missing := [rank for rank in ranks if rank not in results]:
                self._report_missing(name, missing)
                decision = _Decision(ok=False)
            else:
                steps_before = len(self.steps)
                link_plan = report(results)
                decision = _Decision(all(step.ok for step in self.steps[steps_before:]), link_plan)
            store.post(f"{name}/verdict", decision)
        # Rank 0 may need a whole timeout for its own part, and then another for the other ranks'.
        decisions = store.read(f"{name}/verdict", _Decision, [0], 2 * results_timeout + _RESULT_MARGIN)
        if not decisions:
            raise TimeoutError("rank 0 has not taken part")
        return decisions[0]

    def _check_groups(self, store: _DoctorStore, name: str) -> bool:
        """Check the collectives along one dimension. For the world, that starts with ``init_process_group``."""
        launch, layout = self._launch, self._layouts[name]

        def init_world(timeout: timedelta) -> None:
            groups_store = store.store_for_groups()
            dist.init_process_group(
                self._backend, store=groups_store, rank=launch.rank, world_size=launch.world_size, timeout=timeout
            )

        def report(results: dict[int, CheckResult]) -> None:
            self._record(doctor_steps.collectives(name, layout, self._job, results))

        # torch's timeout must come long after the step's, since on NCCL it ends the process before it can report.
        torch_timeout = timedelta(seconds=10 * self._timeout + 60)
        check = CollectiveCheck(self._device, layout)
        message = None
        try:
            _call_with_deadline(lambda: check.run(torch_timeout, init_world if name == WORLD else None), self._timeout)
        except Exception as error:
            message = " ".join(str(error).split())[:_MAX_ERROR_CHARS]
        return self._round(store, f"{name} group", CheckResult, check.result(message), report).ok

    def _report_missing(self, name: str, missing: list[int]) -> None:
        if self._job:
            self._record(doctor_steps.fell_silent(missing, self._job, name))
        else:
            self._record(doctor_steps.never_arrived(missing, self._launch.world_size, self._timeout))

    def _report_settings(self, arrivals: dict[int, _RankDetails]) -> _LinkPlan:
        self._job = [arrival.info for arrival in arrivals.values()]
        self._record(doctor_steps.rendezvous(self._job, self._backend))
        self._record(doctor_steps.settings(self._job))
        return links.plan(self._job, {rank: arrival.port for rank, arrival in arrivals.items()})

    def _report_network(self, failures: dict[int, list[links.LinkFailure]]) -> None:
        step = doctor_steps.network(self._job, failures)
        # Hosts without a usable interface were not tried, so "the hosts reach each other" would be false.
        earlier = {finding.check for earlier_step in self.steps for finding in earlier_step.findings}
        if step.findings or not earlier & {"interface", "loopback"}:
            self._record(step)

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self._on_step(step)


def _call_with_deadline(work: Callable[[], T], timeout: float) -> T:
    """Return ``work()``, or raise what it raises, or raise ``TimeoutError`` after ``timeout`` seconds.

    Work that times out is left running on its thread, so the process must then end with ``os._exit``.
    """
    future = Worker("doctor").submit(work)
    if not wait([future], timeout).done:
        raise TimeoutError(f"no answer within {timeout:g} s")
    return future.result()


class _DoctorStore:
    """Posts this rank's results to the job's store, and reads other ranks', with a deadline on every call.

    Every call raises ``OSError`` or ``RuntimeError`` if the store does not answer. ``StoreGather`` would not do here:
    it needs a barrier first, and hides the store's errors, which are what the doctor has to report.
    """

    def __init__(self, launch: Launch, timeout: float) -> None:
        self._launch = launch
        self._timeout = timeout
        is_host = launch.rank == 0 and not launchers.agent_holds_store()
        if not is_host:
            self._wait_for_port()
        self._connection = _call_with_deadline(
            lambda: StoreConnection(launch.address, launch.port, _PURPOSE, timeout, is_host=is_host),
            timeout + _CONNECT_MARGIN,
        )
        _call_with_deadline(lambda: self._connection.begin_attempt(launch.rank), timeout)

    def store_for_groups(self) -> dist.Store:
        """Return a store for ``init_process_group``, on its own connection, since a group that hangs blocks it."""
        return self._connection.as_torch_store("groups", _GROUP_TIMEOUT_FACTOR * self._timeout)

    def post(self, step: str, value: object) -> None:
        """Publish this rank's result for ``step``, as JSON."""
        text = codec.encode(value).decode()
        _call_with_deadline(lambda: self._connection.set(step, self._launch.rank, value=text), self._timeout)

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
                        with suppress(ValueError, msgspec.DecodeError):  # a malformed result counts as none
                            results[rank] = msgspec.json.decode(data, type=kind)
                if not missing or time.monotonic() > deadline:
                    return dict(sorted(results.items()))
                time.sleep(_POLL_INTERVAL)

        return _call_with_deadline(poll, timeout + self._timeout)

    def _wait_for_port(self) -> None:
        launch = self._launch
        deadline = time.monotonic() + self._timeout
        while error := connection_error(launch.address, launch.port, min(self._timeout, _PROBE_TIMEOUT)):
            if time.monotonic() > deadline:
                raise ConnectionError(error)
            time.sleep(_PROBE_INTERVAL)
