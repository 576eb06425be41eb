"""From what each rank says of its host and settings to faults in the set-up. One small function for each."""

from __future__ import annotations

import ipaddress
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_collguard.utils.text import name_ranks, sentence

_SMALL_SHM = 256 * 2**20
_LOW_MEMLOCK = 1024 * 2**20


@dataclass(frozen=True)
class HostInfo:
    rank: int
    host: str = ""
    host_key: str = ""
    """Equal for ranks that share a network stack."""
    backend: str = "gloo"
    sharded: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)
    """Versions, and the listed environment variables, that should be the same on all ranks."""
    wanted: str = ""
    """The backend's ``*_SOCKET_IFNAME``."""
    interface: str = ""
    """The one that the backend would pick; empty when there is none."""
    address: str = ""
    interfaces: tuple[str, ...] = ()
    route: str = ""
    """The interface that leads to MASTER_ADDR."""
    infiniband: bool = False
    memlock: int | None = None
    shm: int | None = None
    gpu: str = ""

    @property
    def variable(self) -> str:
        return f"{self.backend.upper()}_SOCKET_IFNAME"


@dataclass(frozen=True)
class Finding:
    check: str
    ranks: tuple[int, ...]
    problem: str
    fix: str
    serious: bool = True
    """The job is not likely to run, or not at speed."""


def check(job: Sequence[HostInfo]) -> list[Finding]:
    return [finding for rule in _CHECKS for finding in rule(job)]


def where(ranks: Sequence[HostInfo]) -> str:
    hosts = list(dict.fromkeys(info.host for info in ranks))
    return f"{name_ranks(info.rank for info in ranks)} on {', '.join(hosts[:3])}{' and others' * (len(hosts) > 3)}"


def interface_fix(job: Sequence[HostInfo], info: HostInfo) -> str:
    routes = {each.route for each in job} - {"", "lo"}
    if len(routes) == 1 and routes != {info.interface} and all(routes <= set(each.interfaces) for each in job):
        return f"Set {info.variable}={routes.pop()}, which is how these hosts reach MASTER_ADDR."
    own = f" {info.route} leads to MASTER_ADDR." if info.route not in ("", "lo", info.interface) else ""
    return (
        f"Set {info.variable} to an interface that all hosts share. "
        f"{info.host} has {', '.join(info.interfaces[:8])}.{own}"
    )


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.partition("%")[0]).is_loopback
    except ValueError:
        return False


def absent_interface(job: Sequence[HostInfo]) -> Iterator[Finding]:
    if lacking := [info for info in job if info.wanted and not info.interface]:
        first = lacking[0]
        problem = (
            f"{first.variable}={first.wanted} matches no interface that is up and has an address, for {where(lacking)}."
        )
        yield _finding("interface", lacking, problem, interface_fix(job, first))


def loopback(job: Sequence[HostInfo]) -> Iterator[Finding]:
    looped = [info for info in job if is_loopback(info.address)]
    if looped and len({info.host_key for info in job}) > 1:
        yield looped_back(job, looped)


def looped_back(job: Sequence[HostInfo], looped: Sequence[HostInfo]) -> Finding:
    first = looped[0]
    why = (
        f"{first.variable}={first.wanted}"
        if first.wanted
        else "the host's name resolves to it"
        if first.backend == "gloo"
        else "there is no other"
    )
    problem = (
        f"{first.backend} would use the loopback interface {first.interface} ({why}) "
        f"for {where(looped)}, which other hosts cannot reach."
    )
    return _finding("loopback", looped, problem, interface_fix(job, first))


def _detail_debugging(job: Sequence[HostInfo]) -> Iterator[Finding]:
    if ranks := [info for info in job if info.settings.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"]:
        problem = (
            "Under TORCH_DISTRIBUTED_DEBUG=DETAIL torch keeps each group's first "
            "timeout, so the guard cannot wait for a slow rank."
        )
        if sharded := any(info.sharded for info in ranks):
            problem += " With sharded weights on NCCL, full_tensor() fails under it, and so will the first full save."
        yield _finding(
            "detail",
            ranks,
            problem,
            "Unset it" + ", or gather with lightning_collguard.full_state_dict." * sharded + "." * (not sharded),
            serious=False,
        )


def _differences(job: Sequence[HostInfo]) -> Iterator[Finding]:
    for name in sorted({name for info in job for name in info.settings}):
        by_value: dict[str, list[HostInfo]] = defaultdict(list)
        for info in job:
            by_value[info.settings.get(name, "unset")].append(info)
        if len(by_value) > 1:
            groups = sorted(by_value.items(), key=lambda item: len(item[1]))
            values = "; ".join(f"{value} for {where(ranks)}" for value, ranks in groups[:4])
            serious = name in (
                "torch",
                "NCCL",
                "TORCH_DISTRIBUTED_DEBUG",
                "NCCL_ALGO",
                "NCCL_PROTO",
                "NCCL_IB_DISABLE",
                "NCCL_NET",
            )
            yield _finding(
                f"differs: {name}",
                groups[0][1],
                f"{name} differs between ranks: {values}.",
                "Make it the same everywhere.",
                serious=serious,
            )


def _locked_memory(job: Sequence[HostInfo]) -> Iterator[Finding]:
    if low := [info for info in job if info.infiniband and info.memlock is not None and info.memlock < _LOW_MEMLOCK]:
        problem = (
            f"Locked memory is limited to {(low[0].memlock or 0) // 1024:,} KiB for {where(low)}. "
            "InfiniBand needs more, or fails in ibv_create_cq or ibv_reg_mr."
        )
        yield _finding("memlock", low, problem, "Set `ulimit -l unlimited` (Docker: --ulimit memlock=-1).")


def _shared_memory(job: Sequence[HostInfo]) -> Iterator[Finding]:
    if small := [info for info in job if info.shm is not None and info.shm < _SMALL_SHM]:
        problem = (
            f"/dev/shm has only {(small[0].shm or 0) // 2**20} MiB free for {where(small)}. "
            "NCCL and loader workers fail when it fills."
        )
        yield _finding("shm", small, problem, "Enlarge it (Docker: --shm-size=8g or --ipc=host).", serious=False)


def _shared_gpu(job: Sequence[HostInfo]) -> Iterator[Finding]:
    by_gpu: dict[str, list[HostInfo]] = defaultdict(list)
    for info in job:
        by_gpu[info.gpu].append(info)
    if shared := [ranks for gpu, ranks in by_gpu.items() if gpu and len(ranks) > 1]:
        more = f", and so do the ranks of {len(shared) - 1} other GPUs" if len(shared) > 1 else ""
        fix = "Start one rank per GPU, and check CUDA_VISIBLE_DEVICES and LOCAL_RANK."
        yield _finding(
            "gpu",
            shared[0],
            f"{sentence(where(shared[0]))} share one GPU{more}.",
            fix,
            serious=shared[0][0].backend == "nccl",
        )


def _finding(name: str, ranks: Sequence[HostInfo], problem: str, fix: str, *, serious: bool = True) -> Finding:
    return Finding(name, tuple(info.rank for info in ranks), problem, fix, serious)


_CHECKS: tuple[Callable[[Sequence[HostInfo]], Iterator[Finding]], ...] = (
    _detail_debugging,
    _differences,
    absent_interface,
    loopback,
    _locked_memory,
    _shared_memory,
    _shared_gpu,
)
