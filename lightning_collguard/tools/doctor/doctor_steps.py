"""Turn the ranks' results for each of the doctor's steps into what it reports. These functions do no I/O."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from lightning_collguard._internals.utils.text import counted, duration, name_ranks, sentence
from lightning_collguard.diagnosis import environment, known_errors
from lightning_collguard.diagnosis.environment import HostInfo, SetupFault, ranks_and_hosts
from lightning_collguard.diagnosis.known_errors import ErrorRole
from lightning_collguard.guarding.preflight.launch import Launch
from lightning_collguard.tools.doctor import links
from lightning_collguard.tools.doctor.collective_checks import MESSAGE_BYTES, CheckResult
from lightning_collguard.tools.doctor.mesh import WORLD, Layout

_MAX_FAILED_GROUPS = 8
_MAX_STORE_ERROR_CHARS = 200
_MAX_GROUP_ERROR_CHARS = 300
_SLOW_FACTOR = 5
_SLOW_MARGIN_SECONDS = 0.1
"""A group is slow if it takes ``_SLOW_FACTOR`` times as long as the median group, and this much more."""


@dataclass
class Step:
    """The outcome of one step. Its fields are the keys in the output of ``collguard doctor --json``."""

    name: str
    summary: str = ""
    findings: list[SetupFault] = field(default_factory=list)
    details: list[dict[str, object]] | None = None

    @property
    def ok(self) -> bool:
        """Return whether it found nothing serious."""
        return not any(finding.serious for finding in self.findings)

    def as_dict(self) -> dict[str, object]:
        """Return the step as JSON values."""
        return {**asdict(self), "ok": self.ok}


def store_lost(launch: Launch, host: str, error: Exception) -> Step:
    """Report that this rank cannot reach the store, or that rank 0 does not answer in it."""
    cause = str(error).partition("\n")[0][:_MAX_STORE_ERROR_CHARS]
    problem = (
        f"Rank {launch.rank} on {host} has no answer from rank 0's store at {launch.address}:{launch.port}: {cause}."
    )
    fix = (
        "Check that rank 0 is running, that MASTER_ADDR names its host, and that "
        "MASTER_PORT is free there and open in the firewall."
    )
    return Step("rendezvous", findings=[SetupFault("store", (launch.rank,), problem, fix)])


def never_arrived(missing: Sequence[int], world_size: int, timeout: float) -> Step:
    """Report the ranks that posted nothing for the first step."""
    problem = f"{sentence(name_ranks(missing))} of {world_size} did not report to rank 0 within {duration(timeout)}."
    fix = (
        "Check that every node has started, with the same MASTER_ADDR, MASTER_PORT and world size, or raise --timeout."
    )
    return Step("rendezvous", findings=[SetupFault("missing", tuple(missing), problem, fix)])


def fell_silent(missing: Sequence[int], job: Sequence[HostInfo], step: str) -> Step:
    """Report the ranks that arrived, and then posted nothing for ``step``."""
    problem = (
        f"{sentence(ranks_and_hosts([job[rank] for rank in missing]))} stopped "
        f"answering while the doctor checked the {step}."
    )
    fix = "Read that rank's own output, and its host's system log."
    return Step("rendezvous", findings=[SetupFault("missing", tuple(missing), problem, fix)])


def rendezvous(job: Sequence[HostInfo], backend: str) -> Step:
    """Report that all ranks have arrived."""
    return Step("rendezvous", f"{len(job)} ranks on {counted(_host_count(job), 'host')}, {backend}")


def settings(job: Sequence[HostInfo]) -> Step:
    """Run the start-up checks."""
    details: list[dict[str, object]] = [asdict(info) for info in job]
    return Step("settings", f"torch {job[0].settings.get('torch')}", environment.check(job), details)


def network(job: Sequence[HostInfo], failures: Mapping[int, Sequence[links.LinkFailure]]) -> Step:
    """Report which hosts cannot reach each other."""
    interfaces = ", ".join(sorted({info.interface for info in job}))
    summary = f"the hosts reach each other on {interfaces}" if _host_count(job) > 1 else f"one host, on {interfaces}"
    return Step("network", summary, list(links.findings(job, failures)))


def collectives(name: str, layout: Layout, job: Sequence[HostInfo], results: Mapping[int, CheckResult]) -> Step:
    """Report the times of the groups along the dimension ``name``, and those that failed or were slow."""
    times = [_group_times(ranks, results) for ranks in layout]
    failures = (_group_failure(name, ranks, job, results) for ranks in layout)
    findings = [finding for finding in failures if finding][:_MAX_FAILED_GROUPS]
    if not findings and (slow := _slow_group(name, layout, job, times)):
        findings = [slow]
    slowest = ", ".join(f"{op} {1000 * max(group.get(op, 0.0) for group in times):.1f} ms" for op in times[0])
    return Step(
        name if name == WORLD else f"{name}, {counted(len(layout), 'group')} of {len(layout[0])}",
        f"{MESSAGE_BYTES // 2**20} MiB: {slowest}",
        findings,
        [{"ranks": ranks, "seconds": seconds} for ranks, seconds in zip(layout, times, strict=True)],
    )


def _host_count(job: Sequence[HostInfo]) -> int:
    return len({info.host_key for info in job})


def _group_times(ranks: Sequence[int], results: Mapping[int, CheckResult]) -> dict[str, float]:
    """Return each operation's shortest time in the group, since a rank that came early also timed its wait."""
    return {op: min(results[rank].seconds.get(op, 0.0) for rank in ranks) for op in results[ranks[0]].seconds}


def _group_failure(
    name: str, ranks: Sequence[int], job: Sequence[HostInfo], results: Mapping[int, CheckResult]
) -> SetupFault | None:
    failed: dict[tuple[str, str], list[HostInfo]] = defaultdict(list)
    for rank in ranks:
        if error := results[rank].error:
            failed[results[rank].doing, error].append(job[rank])
    if not failed:
        return None
    # Prefer a real error to a missed deadline, since the ranks that ran out of time were waiting for that rank.
    operation, error = min(failed, key=lambda failure: failure[1].startswith("no answer"))
    affected = failed[operation, error]
    problem = (
        f"In the {name} group of {name_ranks(ranks)}, {operation} failed for "
        f"{ranks_and_hosts(affected)}, interface {affected[0].interface}: {error[:_MAX_GROUP_ERROR_CHARS]}"
    )
    known = known_errors.find(error)
    if known and known.role is ErrorRole.CAUSE:
        fix = known.explanation
    else:
        fix = f"Check the links between these hosts, and {affected[0].variable}."
        if affected[0].backend == "nccl":
            fix += " NCCL_DEBUG=INFO shows what NCCL tried; NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 may narrow it down."
    return SetupFault("group", tuple(ranks), problem, fix)


def _slow_group(
    name: str, layout: Layout, job: Sequence[HostInfo], times: Sequence[Mapping[str, float]]
) -> SetupFault | None:
    totals = [sum(group.values()) for group in times]
    longest, median = max(totals), statistics.median_low(totals)
    if longest <= _SLOW_FACTOR * median + _SLOW_MARGIN_SECONDS:
        return None
    ranks = layout[totals.index(longest)]
    problem = (
        f"The {name} group of {ranks_and_hosts([job[rank] for rank in ranks])} is "
        f"{longest / median:.0f} times slower than the median group."
    )
    return SetupFault("slow", tuple(ranks), problem, "Check the network links of those hosts.", serious=False)
