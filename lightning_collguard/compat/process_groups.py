"""Process groups: listing them, their timeouts and counters, and noticing when they come and go."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lightning_collguard.compat.patches import Undo, wrap
from lightning_collguard.utils.log import warn_on_error


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def default_store() -> Any:
    return c10d._get_default_store()


def base_store(store: Any) -> Any:
    """Return the store under any ``PrefixStore``."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def second_client(store: Any) -> Any:
    """Another connection to ``store``. A client has one lock, so sharing torch's would block the job."""
    if hasattr(store, "clone"):
        return store.clone()
    store = base_store(store)
    return dist.TCPStore(store.host, store.port, is_master=False, timeout=timedelta(seconds=30), wait_for_workers=False)


def live_groups() -> dict[str, Any]:
    """This rank's process groups by name. Do not keep them: that would keep a destroyed group alive."""
    with warn_on_error("cannot list process groups, so only the default group is guarded"):
        return {group.group_name: group for group in list(c10d._world.pg_map)}
    return {} if world() is None else {world().group_name: world()}


def world() -> Any:
    return dist.group.WORLD


def members(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group)


def entry_count(group: Any) -> int:
    """How many operations this rank has entered. On gloo that includes send and recv, so ranks can differ."""
    return int(group._get_sequence_number_for_group())


def backends(group: Any) -> list[Any]:
    """The group's gloo and NCCL backends, under any debugging wrapper."""
    found = (group._get_backend(device) for device in group._device_types)
    unwrapped = (getattr(backend, "wrapped_pg", backend) for backend in found)
    return [backend for backend in unwrapped if hasattr(backend, "options")]


def is_nccl(backend: Any) -> bool:
    return type(backend).__name__ == "ProcessGroupNCCL"


def world_uses_nccl() -> bool:
    return any(map(is_nccl, backends(world())))


def gloo_takes_timeouts() -> bool:
    """Before this method came, gloo kept the timeout that a group was made with, whatever it was told."""
    return hasattr(dist.ProcessGroup, "set_timeout")


def get_timeout(backend: Any) -> float:
    return float(backend.options._timeout.total_seconds())


def set_timeout(backend: Any, seconds: float) -> None:
    """Applies to operations enqueued from now on."""
    setter = getattr(backend, "set_timeout", None) or backend._set_default_timeout
    setter(timedelta(seconds=seconds))


def detail_debugging() -> bool:
    """Whether ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` is in force."""
    return bool(dist.get_debug_level() == dist.DebugLevel.DETAIL)


def on_new_group(adopt: Callable[[], None]) -> Undo:
    """Call ``adopt`` as a group is made, before its first operation could take its timeout along."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        adopt()
        return result

    return wrap(c10d, "_register_process_group", around)


def connect_within(floor: Callable[[], float], asked_for: Callable[[str, float], None]) -> Undo:
    """Give new groups at least ``floor()`` seconds to connect, and tell ``asked_for`` what their maker wanted."""
    signature = inspect.signature(c10d._new_process_group_helper)

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with warn_on_error("cannot give new process groups the strategy's timeout to connect"):
            call = signature.bind(*args, **kwargs)
            wanted = call.arguments["timeout"].total_seconds()
            # torch warns when backend options disagree with the timeout.
            if wanted < floor() and call.arguments.get("backend_options") is None:
                asked_for(call.arguments["group_name"], wanted)
                call.arguments["timeout"] = timedelta(seconds=floor())
                args, kwargs = call.args, call.kwargs
        return original(*args, **kwargs)

    return wrap(c10d, "_new_process_group_helper", around)


def on_world_destroyed(callback: Callable[[], None]) -> Undo:
    """Call ``callback`` inside ``destroy_process_group()``, while the store still stands."""

    def around(original: Callable[..., Any], group: Any) -> Any:
        if group is None:
            callback()
        return original(group)

    return wrap(c10d, "_update_default_pg", around)
