"""One rank's run of ``collguard doctor``. Every rank does each step, and rank 0 says whether to go on."""

from __future__ import annotations

import json
import socket
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_collguard.diagnosis import environment, known_errors
from lightning_collguard.diagnosis.environment import Finding, HostInfo
from lightning_collguard.preflight import collective_checks, host_info, links
from lightning_collguard.preflight.doctor_store import DoctorStore, Launch, within
from lightning_collguard.protocol import codec
from lightning_collguard.utils.text import duration, name_ranks, sentence


@dataclass
class Step:
    name: str
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    details: Any = None

    @property
    def ok(self) -> bool:
        return not any(finding.serious for finding in self.findings)

    def as_dict(self) -> dict[str, Any]:
        return {**asdict(self), "ok": self.ok}


class Doctor:
    def __init__(
        self, launch: Launch, backend: str, mesh: Mapping[str, int], patience: float, show: Callable[[Step], None]
    ) -> None:
        self._launch, self._backend, self._patience, self._show = launch, backend, patience, show
        self._layouts, self._sharded = collective_checks.groups_of(mesh, launch.world), bool(mesh)
        self._device = torch.device("cpu")
        self._job: list[HostInfo] = []
        self._store: DoctorStore | None = None
        self.steps: list[Step] = []
        """Those that this rank has to report: all of them on rank 0, and elsewhere only the loss of the store."""

    def run(self) -> bool:
        """Returns whether all is well."""
        launch = self._launch
        try:
            self._store = DoctorStore(launch, self._patience)
            return self._examine()
        except (OSError, RuntimeError) as error:
            cause = str(error).partition("\n")[0][:200]
            problem = (
                f"Rank {launch.rank} on {socket.gethostname()} has no answer from rank 0's "
                f"store at {launch.address}:{launch.port}: {cause}."
            )
            fix = (
                "Check that rank 0 is running, that MASTER_ADDR names its host, and that "
                "MASTER_PORT is free there and open in the firewall."
            )
            self._record(Step("rendezvous", findings=[Finding("store", (launch.rank,), problem, fix)]))
            return False

    def take_leave(self) -> None:
        """Rank 0 has the report to print and the store to hold, and a launcher ends all ranks when one has failed."""
        if self._store is not None:
            self._store.post("done", None)
            self._store.read("done", range(self._launch.world) if self._launch.rank == 0 else [0], 2.0)

    def _examine(self) -> bool:
        if self._backend == "nccl":
            self._device = torch.device("cuda", self._launch.local_rank % torch.cuda.device_count())
            within(3 * self._patience, torch.cuda.init)
        own = host_info.gather(
            self._launch.rank, self._backend, self._device, self._launch.address, sharded=self._sharded
        )
        port = links.listen(own.address) if own.address else 0
        well, calls = self._round("facts", [json.loads(codec.encode(own)), port], self._judge_facts)
        if calls is None:
            return False
        failures = links.call(calls.get(str(own.rank), []), min(self._patience / 2, 10.0))
        reached, _ = self._round("links", failures, self._judge_links)
        for name in self._layouts if well and reached else ():
            if not self._round(f"drill/{name}", self._drill(name), partial(self._judge_drill, name))[0]:
                return False
        return well and reached

    def _round(self, name: str, result: Any, judge: Callable[[dict[int, Any]], Any]) -> tuple[bool, Any]:
        """Hand ``result`` to rank 0. Returns whether the step went well, and what ``judge`` has for the next."""
        assert self._store is not None
        self._store.post(name, result)
        if self._launch.rank == 0:
            before, results = len(self.steps), self._store.read(name, range(self._launch.world), self._patience + 2)
            missing = [rank for rank in range(self._launch.world) if rank not in results]
            if missing:
                self._report_missing(name, missing)
            onward = None if missing else judge(results)
            self._store.post(f"{name}/verdict", [all(step.ok for step in self.steps[before:]), onward])
        verdict = self._store.read(f"{name}/verdict", [0], 2 * self._patience + 6)
        if not verdict:
            raise TimeoutError("rank 0 has not taken part")
        return verdict[0][0], verdict[0][1]

    def _report_missing(self, name: str, missing: list[int]) -> None:
        who = environment.where([self._job[rank] for rank in missing]) if self._job else name_ranks(missing)
        if self._job:
            problem, fix = (
                f"{sentence(who)} fell silent during the step {name!r}.",
                "Read that rank's own output, and its host's system log.",
            )
        else:
            problem = f"{sentence(who)} of {self._launch.world} did not arrive within {duration(self._patience)}."
            fix = (
                "Check that every node has started, with the same MASTER_ADDR, "
                "MASTER_PORT and world size, or raise --timeout."
            )
        self._record(Step("rendezvous", findings=[Finding("missing", tuple(missing), problem, fix)]))

    def _judge_facts(self, results: dict[int, Any]) -> Any:
        self._job = job = [
            codec.decode(HostInfo, json.dumps(raw).encode()) or HostInfo(rank) for rank, (raw, _) in results.items()
        ]
        hosts = len({each.host_key for each in job})
        self._record(Step("rendezvous", f"{len(job)} ranks on {hosts} host{'s' * (hosts > 1)}, {self._backend}"))
        self._record(
            Step(
                "settings",
                f"torch {job[0].settings.get('torch')}",
                environment.check(job),
                [asdict(each) for each in job],
            )
        )
        usable = [each for each in job if each.address and not (hosts > 1 and environment.is_loopback(each.address))]
        return links.plan(usable, {rank: port for rank, (_, port) in results.items()})

    def _judge_links(self, results: dict[int, Any]) -> None:
        findings = list(links.judge(self._job, results))
        if findings or not any(f.check in ("interface", "loopback") for step in self.steps for f in step.findings):
            interfaces = ", ".join(sorted({each.interface for each in self._job}))
            several = len({each.host_key for each in self._job}) > 1
            self._record(
                Step(
                    "network",
                    f"the hosts reach each other on {interfaces}" if several else f"one host, on {interfaces}",
                    findings,
                )
            )

    def _drill(self, name: str) -> dict[str, Any]:
        drill, error = collective_checks.CollectiveCheck(self._device), None
        try:
            within(
                self._patience,
                lambda: drill.run(self._layouts[name], self._patience, self._connect if name == "world" else None),
            )
        except Exception as caught:
            error = " ".join(str(caught).split())[:600]
        return {"doing": drill.doing, "seconds": dict(drill.seconds), "error": error}

    def _connect(self, timeout: timedelta) -> None:
        assert self._store is not None
        launch = self._launch
        dist.init_process_group(
            self._backend,
            store=self._store.store_for_groups(),
            rank=launch.rank,
            world_size=launch.world,
            timeout=timeout,
        )

    def _judge_drill(self, name: str, results: dict[int, Any]) -> None:
        layout = self._layouts[name]
        findings = [finding for ranks in layout for finding in self._failures(name, ranks, results)][:8]
        # A rank that came early also timed its wait for the others.
        timed = [
            {op: min(results[rank]["seconds"].get(op, 0.0) for rank in ranks) for op in results[ranks[0]]["seconds"]}
            for ranks in layout
        ]
        times = ", ".join(f"{op} {1000 * max(each.get(op, 0.0) for each in timed):.1f} ms" for op in timed[0])
        if not findings and len(layout) > 1:
            totals = [sum(each.values()) for each in timed]
            if max(totals) > 5 * statistics.median_low(totals) + 0.1:
                ranks = layout[totals.index(max(totals))]
                problem = (
                    f"The {name} group of {environment.where([self._job[rank] for rank in ranks])} is "
                    f"{max(totals) / statistics.median_low(totals):.0f} times slower than the median."
                )
                findings.append(Finding("slow", tuple(ranks), problem, "Check those hosts' links.", serious=False))
        title = name if name == "world" else f"{name}, {len(layout)} group{'s' * (len(layout) > 1)} of {len(layout[0])}"
        details = [{"ranks": ranks, "seconds": each} for ranks, each in zip(layout, timed, strict=True)]
        self._record(Step(title, f"{collective_checks.BULK // 2**20} MiB: {times}", findings, details))

    def _failures(self, name: str, ranks: Sequence[int], results: dict[int, Any]) -> Iterator[Finding]:
        failed: dict[tuple[str, str], list[HostInfo]] = defaultdict(list)
        for rank in ranks:
            if error := results[rank]["error"]:
                failed[results[rank]["doing"], error].append(self._job[rank])
        # A rank that ran out of time was waiting for one with an error of its own, if there is one.
        for (doing, error), who in sorted(failed.items(), key=lambda item: item[0][1].startswith("no answer"))[:1]:
            sign, first = known_errors.find(error), who[0]
            problem = (
                f"In the {name} group of {name_ranks(ranks)}, {doing} failed for "
                f"{environment.where(who)}, interface {first.interface}: {error[:300]}"
            )
            fallback = (
                f"Check the links between these hosts, and {first.variable}. NCCL_DEBUG=INFO shows what NCCL "
                "tried; NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 may narrow it down."
            )
            yield Finding(
                "group",
                tuple(ranks),
                problem,
                f"{sign.cause} {sign.advice}" if sign and sign.role == "cause" else fallback,
            )

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self._show(step)
