"""torch's flight recorder: which collectives this rank has entered, and which are in flight.

gloo and NCCL each have a recorder of their own. Dumps hold the GIL, so only :func:`status` is cheap enough to poll.
"""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_collguard.compat import process_groups
from lightning_collguard.utils.log import warn_on_error

Frame = tuple[str, int, str]

_OLD_VARIABLE, _ON_BY_DEFAULT = "TORCH_NCCL_TRACE_BUFFER_SIZE", "2.11"
VARIABLE = "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.8" else _OLD_VARIABLE
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2, "Byte": 1, "Char": 1}


@dataclass(frozen=True)
class Entry:
    backend: str
    group: str
    seq: int
    """Position among the group's collectives. The same on all members, send and recv notwithstanding."""
    name: str
    p2p: bool
    shape: str
    nbytes: int | None
    in_flight: bool
    timeout: float | None
    thread: int
    in_backward: bool
    """Enqueued by one of autograd's device threads, which work for the training thread."""
    frames: tuple[Frame, ...]
    """Innermost first."""


def switch_on() -> None:
    """Older releases record nothing unless asked before the first process group. The user's own setting stands."""
    if _size() is None and torch.__version__ < _ON_BY_DEFAULT and not process_groups.initialized():
        os.environ[VARIABLE] = "2000"


def exists(backend: str) -> bool:
    return hasattr(torch._C._distributed_c10d, _DUMPS[backend])


def is_on() -> bool:
    size = _size()
    return torch.__version__ >= _ON_BY_DEFAULT if size is None else size.strip() not in ("", "0")


def available(backend: str) -> bool:
    """Whether this torch records ``backend``'s operations, and they can be read."""
    return is_on() and exists(backend) and bool(_dump(backend, entries=False))


def status(backend: str) -> dict[str, tuple[int, int]]:
    """The last operation enqueued and the last completed, per recorder-internal group id."""
    found = _dump(backend, entries=False).get("pg_status", {})
    return {
        key: (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
        for key, group in found.items()
    }


def entries(backend: str, *, stacks: bool = False, active_only: bool = False) -> list[Entry]:
    """Recorded operations, oldest first. gloo ignores ``active_only``."""
    with warn_on_error(f"cannot read {backend}'s flight recorder, so diverged ranks will show as stalled"):
        return list(_parse(backend, _dump(backend, entries=True, stacks=stacks, active_only=active_only)))
    return []


def _size() -> str | None:
    return os.environ.get(VARIABLE, os.environ.get(_OLD_VARIABLE))


def _dump(backend: str, *, entries: bool, stacks: bool = False, active_only: bool = False) -> dict[str, Any]:
    with warn_on_error(f"cannot read {backend}'s flight recorder, so diverged ranks will show as stalled"):
        dump = getattr(torch._C._distributed_c10d, _DUMPS[backend])
        return dict(pickle.loads(dump(entries, stacks, active_only)))  # this process's own data
    return {}


def _parse(backend: str, dump: dict[str, Any]) -> Iterator[Entry]:
    for raw in dump.get("entries", ()):
        in_flight = not raw["retired"]
        if in_flight and backend == "nccl":
            # NCCL leaves some entries unretired for good, such as the parts of a batched send.
            group = dump["pg_status"].get(str(raw["pg_id"]), {})
            busy = group.get("last_enqueued_collective") != group.get("last_completed_collective")
            in_flight = busy and raw["state"] != "completed"
        sizes, dtypes = raw["input_sizes"], raw["input_dtypes"]
        single = len(sizes) == 1 and len(dtypes) == 1
        yield Entry(
            backend=backend,
            group=str(raw["process_group"][0]),
            seq=raw["collective_seq_id"],
            name=raw["profiling_name"].partition(":")[2],
            p2p=raw["is_p2p"],
            shape=f"{dtypes[0].lower()}{list(sizes[0])}" if single else "",
            nbytes=math.prod(sizes[0]) * _BYTES[dtypes[0]] if single and dtypes[0] in _BYTES else None,
            in_flight=in_flight,
            timeout=raw["timeout_ms"] / 1000 if raw.get("timeout_ms") else None,
            thread=int(raw.get("thread_id") or 0),
            in_backward=str(raw.get("thread_name", "")).startswith("pt_autograd"),
            frames=tuple((frame["filename"], frame["line"], frame["name"]) for frame in raw.get("frames", ())),
        )
