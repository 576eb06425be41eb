"""Reads torch's flight recorder: which collectives this rank has entered, and which are in flight.

Each backend has a recorder of its own. A dump holds the GIL, so only :meth:`Recorder.status` is cheap enough to poll.
"""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.utils.log import warn_on_error

Frame = tuple[str, int, str]
"""A path, a line and a function's name."""
Dump = dict[str, Any]

_OLD_VARIABLE = "TORCH_NCCL_TRACE_BUFFER_SIZE"
_ON_BY_DEFAULT = "2.11"
VARIABLE = "TORCH_FR_BUFFER_SIZE" if torch.__version__ >= "2.8" else _OLD_VARIABLE
_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2, "Byte": 1, "Char": 1}


@dataclass(frozen=True)
class RecordedCall:
    """Describes one operation that torch has recorded."""

    group: str
    group_id: str
    """The recorder's own number for the group, by which :meth:`Recorder.status` goes."""
    seq: int
    """Position among the group's collectives. Sends and receives do not count, so it is the same on all members."""
    name: str
    p2p: bool
    shape: str
    nbytes: int | None
    in_flight: bool
    timeout: float | None
    thread: int
    in_backward: bool
    """The operation was enqueued by one of autograd's device threads, which work for the training thread."""
    frames: tuple[Frame, ...]
    """Innermost first."""


def switch_on() -> None:
    """Ask an older torch to record, which works only before the first process group. The user's setting stands."""
    if _size() is None and torch.__version__ < _ON_BY_DEFAULT and not process_groups.initialized():
        os.environ[VARIABLE] = "2000"


def is_on() -> bool:
    """Whether the environment lets torch record."""
    size = _size()
    return torch.__version__ >= _ON_BY_DEFAULT if size is None else size.strip() not in ("", "0")


def _size() -> str | None:
    return os.environ.get(VARIABLE, os.environ.get(_OLD_VARIABLE))


class Recorder:
    """Reads the recorder of gloo, or of a backend that torch records by a hook. An entry is in flight until retired.

    Args:
        backend: The backend's name.
        function: The name of torch's function that dumps the recorder.
        arguments: Further keywords for it.
    """

    slow_stacks = False
    """The first dump with stacks takes seconds."""

    def __init__(self, backend: str, function: str, /, **arguments: str) -> None:
        self.backend = backend
        self._function = function
        self._arguments = arguments
        self._readable: bool | None = None

    @property
    def exists(self) -> bool:
        """Whether this torch has the recorder."""
        return hasattr(torch._C._distributed_c10d, self._function)

    @property
    def readable(self) -> bool:
        """Whether the recorder is on, and no dump of it has failed."""
        if self._readable is None:
            self._readable = is_on() and self.exists and bool(self._dump(entries=False))
        return self._readable

    def status(self) -> dict[str, tuple[int, int]]:
        """Return the last operation enqueued and the last completed, by :attr:`Entry.group_id`."""
        with warn_on_error(self._warning):
            groups = self._dump(entries=False).get("pg_status", {})
            return {
                key: (int(group["last_enqueued_collective"]), int(group["last_completed_collective"]))
                for key, group in groups.items()
            }
        self._readable = False
        return {}

    def entries(self, *, stacks: bool = False) -> list[RecordedCall]:
        """Return all recorded operations, oldest first."""
        return self._read(self._dump(entries=True, stacks=stacks))

    def recent_entries(self) -> list[RecordedCall]:
        """Return at least the operations in flight, by the cheapest dump that shows them."""
        return self.entries()

    def parse(self, dump: Dump) -> list[RecordedCall]:
        """Turn a dump into entries."""
        return [_entry(raw, flying) for raw, flying in zip(dump.get("entries", ()), self._in_flight(dump), strict=True)]

    @property
    def _warning(self) -> str:
        return f"cannot read {self.backend}'s flight recorder, so its timeouts stay as they are"

    def _read(self, dump: Dump) -> list[RecordedCall]:
        with warn_on_error(self._warning):
            return self.parse(dump)
        self._readable = False
        return []

    def _in_flight(self, dump: Dump) -> Iterator[bool]:
        return (not raw["retired"] for raw in dump.get("entries", ()))

    def _dump(self, *, entries: bool, stacks: bool = False, active_only: bool = False) -> Dump:
        with warn_on_error(self._warning):
            dump = getattr(torch._C._distributed_c10d, self._function)
            return dict(pickle.loads(dump(entries, stacks, active_only, **self._arguments)))  # this process's own data
        self._readable = False
        return {}


class NcclRecorder(Recorder):
    """Reads the recorder of classic NCCL, whose watchdog leaves some finished entries unretired for good."""

    slow_stacks = True

    def recent_entries(self) -> list[RecordedCall]:
        active = self._dump(entries=True, active_only=True)
        # Whether a part of a coalesced operation is over shows only in a later entry, which may have been retired.
        has_parts = any(_may_be_part(raw) for raw in active.get("entries", ()))
        return self.entries() if has_parts else self._read(active)

    def _in_flight(self, dump: Dump) -> Iterator[bool]:
        closing: dict[tuple[object, ...], bool] = {}
        newest_first = []
        for raw in reversed(dump.get("entries", ())):
            operation = (raw["pg_id"], raw["collective_seq_id"], raw["p2p_seq_id"])
            flying = not raw["retired"] and raw["state"] != "completed" and _is_watched(raw, dump)
            if raw["profiling_name"].endswith(":coalesced"):
                closing[operation] = flying
            # The parts of `batch_isend_irecv` are never retired. The entry that closes them has their numbers.
            newest_first.append(flying and closing.get(operation, True))
        return reversed(newest_first)


def _may_be_part(raw: dict[str, Any]) -> bool:
    return bool(raw["is_p2p"]) or raw["profiling_name"].endswith("_oop")


def _is_watched(raw: dict[str, Any], dump: Dump) -> bool:
    """Whether NCCL's watchdog may hold this entry's work. It never gets one that was captured into a CUDA graph."""
    group = dump["pg_status"].get(str(raw["pg_id"]), {})
    enqueued, completed = (int(group.get(f"last_{name}_collective", -1)) for name in ("enqueued", "completed"))
    # Sends and collectives are numbered apart, so the two figures can be equal while an operation is in flight.
    return enqueued != completed or enqueued == raw["p2p_seq_id" if raw["is_p2p"] else "collective_seq_id"]


def _entry(raw: dict[str, Any], in_flight: bool) -> RecordedCall:
    sizes, dtypes = raw["input_sizes"], raw["input_dtypes"]
    single = len(sizes) == 1 and len(dtypes) == 1
    return RecordedCall(
        group=str(raw["process_group"][0]),
        group_id=str(raw["pg_id"]),
        seq=raw["collective_seq_id"],
        name=raw["profiling_name"].rpartition(":")[2],
        p2p=raw["is_p2p"],
        shape=f"{dtypes[0].lower()}{list(sizes[0])}" if single else "",
        nbytes=math.prod(sizes[0]) * _BYTES[dtypes[0]] if single and dtypes[0] in _BYTES else None,
        in_flight=in_flight,
        timeout=raw["timeout_ms"] / 1000 if raw.get("timeout_ms") else None,
        thread=int(raw.get("thread_id") or 0),
        in_backward=str(raw.get("thread_name", "")).startswith("pt_autograd"),
        frames=tuple((frame["filename"], frame["line"], frame["name"]) for frame in raw.get("frames", ())),
    )
