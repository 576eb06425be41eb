"""What this rank can tell of its host and settings. It sends no packet, and opens no CUDA context."""

from __future__ import annotations

import os
import platform
import shutil
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil
import torch

from lightning_collguard import __version__
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.probes.processes import host_key

SETTINGS = (
    "TORCH_DISTRIBUTED_DEBUG",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING",
    "TORCH_NCCL_BLOCKING_WAIT",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_NET",
    "NCCL_IB_DISABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "NCCL_NVLS_ENABLE",
    "NCCL_CUMEM_ENABLE",
    "NCCL_BUFFSIZE",
)
"""With the interface variables, all of the environment that ever leaves a rank."""


def of_strategy(strategy: Any) -> HostInfo:
    device = strategy.root_device
    named = str(getattr(strategy, "process_group_backend", None) or ("nccl" if device.type == "cuda" else "gloo"))
    sharded = any("FSDP" in cls.__name__ or "ModelParallel" in cls.__name__ for cls in type(strategy).__mro__)
    master = strategy.cluster_environment.main_address
    return gather(strategy.global_rank, "nccl" if "nccl" in named else "gloo", device, master, sharded=sharded)


def gather(rank: int, backend: str, device: torch.device, master: str, *, sharded: bool = False) -> HostInfo:
    addresses, wanted = _addresses(), os.environ.get(f"{backend.upper()}_SOCKET_IFNAME", "")
    interface, address = pick_for_nccl(addresses, wanted) if backend == "nccl" else _pick_for_gloo(addresses, wanted)
    return HostInfo(
        rank=rank,
        host=socket.gethostname(),
        host_key=host_key(),
        backend=backend,
        sharded=sharded,
        settings={**_versions(backend), **{name: os.environ[name][:60] for name in SETTINGS if name in os.environ}},
        wanted=wanted[:60],
        interface=interface,
        address=address,
        interfaces=tuple(addresses)[:32],
        route=_route(addresses, master),
        infiniband=backend == "nccl" and os.environ.get("NCCL_IB_DISABLE") != "1" and _has_infiniband(),
        memlock=_memlock(),
        shm=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        gpu=_gpu(device),
    )


def own_addresses() -> set[str]:
    return {address for found in _addresses().values() for address in found}


def pick_for_nccl(addresses: Mapping[str, list[str]], wanted: str) -> tuple[str, str]:
    """NCCL's rule: a list of prefixes, ``^`` to exclude them, ``=`` for exact names. Unset, it prefers ``ib``."""
    for rule in [wanted] if wanted else ["ib", "^docker,lo,virbr", "docker", "lo"]:
        exclude, exact = rule.startswith("^"), rule.lstrip("^").startswith("=")
        names = [name.partition(":")[0] for name in rule.lstrip("^=").split(",") if name]
        for interface, found in addresses.items():
            if any(interface == name if exact else interface.startswith(name) for name in names) != exclude:
                return interface, found[0]
    return "", ""


def _pick_for_gloo(addresses: Mapping[str, list[str]], wanted: str) -> tuple[str, str]:
    """The named interfaces, which must all be there; else wherever the host's name resolves to; else loopback."""
    if wanted:
        names = wanted.split(",")
        return (names[0], addresses[names[0]][0]) if all(name in addresses for name in names) else ("", "")
    with suppress(OSError):
        for *_, (address, *_) in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            if interface := _interface_of(addresses, str(address)):
                return interface, str(address)
    return _interface_of(addresses, "127.0.0.1"), "127.0.0.1"


def _addresses() -> dict[str, list[str]]:
    """Of the interfaces that are up, IPv4 first."""
    stats, found = psutil.net_if_stats(), {}
    for name, entries in psutil.net_if_addrs().items():
        usable = [e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family]
        if usable and (name not in stats or stats[name].isup or "up" in stats[name].flags.split(",")):
            found[name] = usable
    return found


def _interface_of(addresses: Mapping[str, list[str]], address: str) -> str:
    address = "127.0.0.1" if address.startswith("127.") else address
    return next((name for name, found in addresses.items() if address in found), "")


def _route(addresses: Mapping[str, list[str]], master: str) -> str:
    with suppress(OSError, UnicodeError):
        family, _, _, _, target = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # for UDP, this only consults the routing table
            return _interface_of(addresses, probe.getsockname()[0])
    return ""


def _versions(backend: str) -> dict[str, str]:
    found = {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        "lightning_collguard": __version__,
    }
    if lightning := sys.modules.get("lightning") or sys.modules.get("pytorch_lightning"):
        found["Lightning"] = lightning.__version__
    if backend == "nccl":
        with suppress(Exception):
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def _has_infiniband() -> bool:
    return (
        os.path.isdir("/sys/class/infiniband")
        and bool(os.listdir("/sys/class/infiniband"))
        and os.path.isdir("/dev/infiniband")
    )


def _memlock() -> int | None:
    with suppress(ImportError, AttributeError):
        import resource

        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        return None if limit == resource.RLIM_INFINITY else limit
    return None


def _gpu(device: torch.device) -> str:
    """NCCL tells GPUs apart by host and device, and ``NCCL_HOSTID`` stands in for the host."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return ""
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"
