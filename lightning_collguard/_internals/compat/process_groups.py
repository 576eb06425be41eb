"""Lists process groups, reaches their store, and notices when they come and go."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lightning_collguard._internals.compat.patches import Undo, wrap
from lightning_collguard._internals.utils.log import warn_on_error

_CONNECT_TIMEOUT = timedelta(seconds=30)


def initialized() -> bool:
    """Whether this process has a default process group."""
    return dist.is_available() and dist.is_initialized()


def world() -> dist.ProcessGroup:
    """Return the default process group. Raises ``ValueError`` if there is none."""
    if dist.group.WORLD is None:
        raise ValueError("There is no default process group.")
    return dist.group.WORLD


def is_world(group: dist.ProcessGroup) -> bool:
    """Whether ``group`` is the default process group."""
    return group is dist.group.WORLD


def live_groups() -> list[dist.ProcessGroup]:
    """Return this rank's process groups. Do not keep them: that would keep a destroyed group alive."""
    with warn_on_error("cannot list process groups, so only the default group is guarded"):
        return list(c10d._world.pg_map)
    return [world()] if initialized() else []


def members(group: dist.ProcessGroup) -> list[int]:
    """Return the global ranks in ``group``; none while it is being made or destroyed."""
    try:
        return dist.get_process_group_ranks(group)
    except KeyError:
        return []


def default_store() -> dist.Store:
    """Return torch's own client of the store through which the ranks met."""
    return c10d._get_default_store()


def base_store(store: dist.Store) -> dist.Store:
    """Return the store under any ``PrefixStore``."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def second_client(store: dist.Store) -> dist.Store:
    """Open another connection to ``store``."""
    if hasattr(store, "clone"):
        return store.clone()
    server = base_store(store)
    if not isinstance(server, dist.TCPStore):
        raise TypeError(f"this torch cannot open a second client of a {type(server).__name__}")
    return dist.TCPStore(server.host, server.port, is_master=False, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)


def detail_debugging() -> bool:
    """Whether ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` is in force."""
    return bool(dist.get_debug_level() == dist.DebugLevel.DETAIL)


def on_new_group(callback: Callable[[], None]) -> Undo:
    """Call ``callback`` as a group is made, before its first operation could take its timeout along."""

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback()
        return result

    return wrap(c10d, "_register_process_group", around)


def choose_connect_timeout(choose: Callable[[str, str, float], float]) -> Undo:
    """Make each new group with the timeout ``choose(group name, backend, seconds asked for)``.

    Connecting a group waits for all of its members, under the timeout that it is made with.
    """
    signature = inspect.signature(c10d._new_process_group_helper)

    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with warn_on_error("cannot give new process groups the strategy's timeout to connect"):
            call = signature.bind(*args, **kwargs)
            given = call.arguments
            if given.get("backend_options") is None:  # torch warns when these disagree with the timeout
                seconds = choose(given["group_name"], str(given["backend"]), given["timeout"].total_seconds())
                given["timeout"] = timedelta(seconds=seconds)
                args, kwargs = call.args, call.kwargs
        return original(*args, **kwargs)

    return wrap(c10d, "_new_process_group_helper", around)


def on_world_destroyed(callback: Callable[[], None]) -> Undo:
    """Call ``callback`` inside ``destroy_process_group()``, while the store still stands."""

    def around(original: Callable[..., Any], group: dist.ProcessGroup | None) -> Any:
        if group is None:
            callback()
        return original(group)

    return wrap(c10d, "_update_default_pg", around)
