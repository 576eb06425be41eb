"""Collects what the start-up checks need to know about this rank's host and settings, without using the GPU."""

from __future__ import annotations

import os
import platform
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

import torch

from lightning_collguard._internals.compat import lightning_state
from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.guarding.preflight import interfaces
from lightning_collguard.guarding.probes.processes import host_key

if TYPE_CHECKING:
    from lightning import fabric, pytorch

    ParallelStrategy: TypeAlias = fabric.strategies.ParallelStrategy | pytorch.strategies.ParallelStrategy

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
"""The variables that are compared between ranks. Of the rest, only ``*_SOCKET_IFNAME`` and ``NCCL_HOSTID`` are sent."""

_MAX_VALUE_CHARS = 60
_MAX_INTERFACES = 32
NCCL_SYSTEM_FILE = "/etc/nccl.conf"
_MAX_FILE_CHARS = 64 * 1024


def of_strategy(strategy: object) -> HostInfo:
    """Describe this rank of a parallel strategy. This may block while it resolves host names."""
    parallel = cast("ParallelStrategy", strategy)
    assert parallel.cluster_environment is not None
    device = parallel.root_device
    configured = getattr(strategy, "process_group_backend", None)
    uses_nccl = "nccl" in str(configured) if configured else device.type == "cuda"
    sharded = any("FSDP" in cls.__name__ or "ModelParallel" in cls.__name__ for cls in type(strategy).__mro__)
    store_host = parallel.cluster_environment.main_address
    info = collect(parallel.global_rank, "nccl" if uses_nccl else "gloo", device, store_host, sharded=sharded)
    return replace(info, settings={**info.settings, **lightning_state.setup(strategy)})


def collect(rank: int, backend: str, device: torch.device, store_host: str, *, sharded: bool = False) -> HostInfo:
    """Describe this process as ``rank`` of a job. This may block while it resolves host names."""
    addresses = interfaces.addresses_by_interface()
    settings = _nccl_settings(with_files=backend == "nccl")
    unset = Setting("")
    wanted = settings.get(f"{backend.upper()}_SOCKET_IFNAME", unset)
    pick = interfaces.pick_for_nccl if backend == "nccl" else interfaces.pick_for_gloo
    interface = pick(addresses, wanted.value)
    variables = {name: settings[name].value[:_MAX_VALUE_CHARS] for name in SETTINGS if name in settings}
    return HostInfo(
        rank=rank,
        host=socket.gethostname(),
        host_key=host_key(),
        backend=backend,
        sharded=sharded,
        settings={**_versions(backend), **variables},
        wanted=wanted.value[:_MAX_VALUE_CHARS],
        interface=interface.name,
        address=interface.address,
        interfaces=tuple(addresses)[:_MAX_INTERFACES],
        route=interfaces.route_to(addresses, store_host),
        infiniband=backend == "nccl" and variables.get("NCCL_IB_DISABLE") != "1" and _has_infiniband(),
        memlock=_memlock_limit(),
        shm=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        gpu=_gpu_id(device, settings.get("NCCL_HOSTID", unset).value),
        files={
            name: settings[name].file for name in (*variables, "NCCL_SOCKET_IFNAME") if settings.get(name, unset).file
        },
    )


def _versions(backend: str) -> dict[str, str]:
    found = {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": str(torch.__version__),
        # Not imported: the package's __init__ names the public modules, which lie above this one.
        "lightning_collguard": sys.modules["lightning_collguard"].__version__,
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


def _memlock_limit() -> int | None:
    with suppress(ImportError, AttributeError):  # Windows has no such limit
        import resource

        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        return None if limit == resource.RLIM_INFINITY else limit
    return None


def _gpu_id(device: torch.device, host_id: str) -> str:
    """Identify the GPU as NCCL does, for which ``NCCL_HOSTID`` can make one device count as several.

    Empty if CUDA is not initialised yet, since asking would initialise it.
    """
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return ""
    return f"{host_id}/{torch.cuda.get_device_properties(device).uuid}"


class Setting(NamedTuple):
    """Holds a variable's value, and the file that it comes from; no file if it is set in the environment."""

    value: str
    file: str = ""


def _nccl_settings(*, with_files: bool) -> dict[str, Setting]:
    """Find settings as NCCL does: in the environment and, ``with_files``, in the user's file and then the system's."""
    found = {name: Setting(value) for name, value in os.environ.items()}
    if with_files:
        for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), NCCL_SYSTEM_FILE):
            for name, value in _read_nccl_file(path):
                found.setdefault(name, Setting(value, path))
    return found


def _read_nccl_file(path: str) -> Iterator[tuple[str, str]]:
    """Yield a file's ``NAME=value`` lines. Like NCCL, this strips neither spaces nor quotes."""
    text = ""
    with suppress(OSError), open(path, errors="replace", newline="") as file:
        text = file.read(_MAX_FILE_CHARS)
    for line in text.split("\n"):
        name, equals, value = line.partition("=")
        if equals and name.startswith("NCCL_"):
            yield name, value
