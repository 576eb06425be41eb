"""Make the start-up checks: compare what the ranks say of their hosts and settings, and find faults in the set-up.

A check is a function from all ranks' :class:`HostInfo` to findings. To add one, list it in ``_CHECKS``.
"""

from __future__ import annotations

import ipaddress
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_collguard._internals.utils.text import name_ranks, sentence

_MIN_SHM_BYTES = 256 * 2**20
_MIN_MEMLOCK_BYTES = 1024 * 2**20
_MUST_MATCH = ("torch", "NCCL", "TORCH_DISTRIBUTED_DEBUG", "NCCL_ALGO", "NCCL_PROTO", "NCCL_IB_DISABLE", "NCCL_NET")
"""The settings for which a difference between ranks is serious."""
_MAX_HOSTS_NAMED = 3
_MAX_INTERFACES_NAMED = 8
_MAX_VALUES_NAMED = 4


@dataclass(frozen=True)
class HostInfo:
    """One rank's host and settings. The fields are keys in the output of ``collguard doctor --json``."""

    rank: int
    host: str = ""
    host_key: str = ""
    """Equal for ranks that share a network stack."""
    backend: str = "gloo"
    sharded: bool = False
    """The job shards its weights."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Versions, environment variables and arguments of the Trainer or of DDP that should be the same on all ranks."""
    wanted: str = ""
    """The value of the backend's ``*_SOCKET_IFNAME``."""
    interface: str = ""
    """The interface that the backend would pick; empty when there is none."""
    address: str = ""
    """The address of ``interface``."""
    interfaces: tuple[str, ...] = ()
    """All interfaces that are up."""
    route: str = ""
    """The interface that leads to MASTER_ADDR."""
    infiniband: bool = False
    """The host has InfiniBand, and NCCL would use it."""
    memlock: int | None = None
    """The limit on locked memory, in bytes; ``None`` if there is none."""
    shm: int | None = None
    """Free bytes in /dev/shm; ``None`` if it does not exist."""
    gpu: str = ""
    """Equal for ranks that share a GPU; empty if unknown."""
    files: Mapping[str, str] = field(default_factory=dict)
    """The file, such as /etc/nccl.conf, that each setting comes from, if it comes from one."""

    def origin(self, name: str) -> str:
        """Return the words that say which file sets the variable ``name``, if one does."""
        return f" (set in {self.files[name]})" if name in self.files else ""

    @property
    def variable(self) -> str:
        """The name of the environment variable that chooses the backend's interface."""
        return f"{self.backend.upper()}_SOCKET_IFNAME"


@dataclass(frozen=True)
class SetupFault:
    """One fault in the set-up. The fields are keys in the output of ``collguard doctor --json``."""

    check: str
    ranks: tuple[int, ...]
    problem: str
    fix: str
    serious: bool = True
    """The job is not likely to run, or not at speed."""


def check(job: Sequence[HostInfo]) -> list[SetupFault]:
    """Run all checks."""
    return [finding for rule in _CHECKS for finding in rule(job)]


def ranks_and_hosts(ranks: Sequence[HostInfo]) -> str:
    """Name ranks with their hosts, as in ``ranks 0-3 on node-a, node-b``."""
    hosts = list(dict.fromkeys(info.host for info in ranks))
    others = " and others" if len(hosts) > _MAX_HOSTS_NAMED else ""
    return f"{name_ranks(info.rank for info in ranks)} on {', '.join(hosts[:_MAX_HOSTS_NAMED])}{others}"


def interface_fix(job: Sequence[HostInfo], info: HostInfo) -> str:
    """Advise which interface to use, for a rank whose own does not work."""
    routes = {each.route for each in job} - {"", "lo"}
    if len(routes) == 1:
        (shared,) = routes
        if shared != info.interface and all(shared in each.interfaces for each in job):
            return f"Set {info.variable}={shared}, which is how these hosts reach MASTER_ADDR."
    hint = f" {info.route} leads to MASTER_ADDR." if info.route not in ("", "lo", info.interface) else ""
    return (
        f"Set {info.variable} to an interface that all hosts share. "
        f"{info.host} has {', '.join(info.interfaces[:_MAX_INTERFACES_NAMED])}.{hint}"
    )


def is_loopback(address: str) -> bool:
    """Return whether ``address`` is an IP address that only its own host can reach."""
    try:
        return ipaddress.ip_address(address.partition("%")[0]).is_loopback
    except ValueError:
        return False


def absent_interface(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    """Find the ranks whose ``*_SOCKET_IFNAME`` matches no interface."""
    if ranks := [info for info in job if info.wanted and not info.interface]:
        first = ranks[0]
        problem = (
            f"{first.variable}={first.wanted}{first.origin(first.variable)} matches no interface that is up "
            f"and has an address, for {ranks_and_hosts(ranks)}."
        )
        yield _finding("interface", ranks, problem, interface_fix(job, first))


def loopback_finding(job: Sequence[HostInfo], ranks: Sequence[HostInfo]) -> SetupFault:
    """Describe ``ranks`` that would use the loopback interface in a job of several hosts."""
    first = ranks[0]
    if first.wanted:
        reason = f"{first.variable}={first.wanted}{first.origin(first.variable)}"
    elif first.backend == "gloo":
        reason = "the host's name resolves to it"
    else:
        reason = "the host has no other interface"
    problem = (
        f"{first.backend} would use the loopback interface {first.interface} ({reason}) "
        f"for {ranks_and_hosts(ranks)}, which other hosts cannot reach."
    )
    return _finding("loopback", ranks, problem, interface_fix(job, first))


def _loopback(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    ranks = [info for info in job if is_loopback(info.address)]
    if ranks and len({info.host_key for info in job}) > 1:
        yield loopback_finding(job, ranks)


def _detail_debugging(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    if ranks := [info for info in job if info.settings.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"]:
        problem = (
            "Under TORCH_DISTRIBUTED_DEBUG=DETAIL torch keeps each group's first "
            "timeout, so the guard cannot wait for a slow rank."
        )
        fix = "Unset TORCH_DISTRIBUTED_DEBUG."
        if any(info.sharded for info in ranks):
            problem += " With sharded weights on NCCL, full_tensor() fails under it, and so will the first full save."
            fix = "Unset TORCH_DISTRIBUTED_DEBUG, or gather with lightning_collguard.full_state_dict."
        yield _finding("detail", ranks, problem, fix, serious=False)


def _differences(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    for name in sorted({name for info in job for name in info.settings}):
        by_value: dict[str, list[HostInfo]] = defaultdict(list)
        for info in job:
            by_value[info.settings.get(name, "unset")].append(info)
        if len(by_value) > 1:
            values = sorted(by_value, key=lambda value: len(by_value[value]))  # the rarest is the suspect
            parts = [
                f"{value}{by_value[value][0].origin(name)} for {ranks_and_hosts(by_value[value])}"
                for value in values[:_MAX_VALUES_NAMED]
            ]
            yield _finding(
                f"differs: {name}",
                by_value[values[0]],
                f"{sentence(name) if ' ' in name else name} differs between ranks: {'; '.join(parts)}.",
                "Make that setting the same on every rank.",
                serious=name in _MUST_MATCH,
            )


def _locked_memory(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    ranks = [info for info in job if info.infiniband and info.memlock is not None and info.memlock < _MIN_MEMLOCK_BYTES]
    if ranks:
        problem = (
            f"Locked memory is limited to {(ranks[0].memlock or 0) // 1024:,} KiB for {ranks_and_hosts(ranks)}. "
            "InfiniBand needs more, and otherwise fails in ibv_create_cq or ibv_reg_mr."
        )
        yield _finding("memlock", ranks, problem, "Set `ulimit -l unlimited` (Docker: --ulimit memlock=-1).")


def _shared_memory(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    if ranks := [info for info in job if info.shm is not None and info.shm < _MIN_SHM_BYTES]:
        problem = (
            f"/dev/shm has only {(ranks[0].shm or 0) // 2**20} MiB free for {ranks_and_hosts(ranks)}. "
            "NCCL and loader workers fail when it fills."
        )
        yield _finding("shm", ranks, problem, "Enlarge /dev/shm (Docker: --shm-size=8g or --ipc=host).", serious=False)


def _shared_gpu(job: Sequence[HostInfo]) -> Iterator[SetupFault]:
    by_gpu: dict[str, list[HostInfo]] = defaultdict(list)
    for info in job:
        by_gpu[info.gpu].append(info)
    if shared := [ranks for gpu, ranks in by_gpu.items() if gpu and len(ranks) > 1]:
        ranks, *others = shared
        more = f", and so do the ranks of {len(others)} other GPUs" if others else ""
        problem = f"{sentence(ranks_and_hosts(ranks))} share one GPU{more}."
        fix = "Start one rank per GPU, and check CUDA_VISIBLE_DEVICES and LOCAL_RANK."
        yield _finding("gpu", ranks, problem, fix, serious=ranks[0].backend == "nccl")


def _finding(name: str, ranks: Sequence[HostInfo], problem: str, fix: str, *, serious: bool = True) -> SetupFault:
    return SetupFault(name, tuple(info.rank for info in ranks), problem, fix, serious)


_CHECKS: tuple[Callable[[Sequence[HostInfo]], Iterator[SetupFault]], ...] = (
    _detail_debugging,
    _differences,
    absent_interface,
    _loopback,
    _locked_memory,
    _shared_memory,
    _shared_gpu,
)
