"""Says for each backend how its timeout is read and set, what can be seen of it, and which errors are its own."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from lightning_collguard._internals.compat import flight_recorder, process_groups
from lightning_collguard._internals.compat.flight_recorder import NcclRecorder, Recorder

_ERROR_CLASSES = frozenset({"DistBackendError", "DistNetworkError", "DistStoreError"})
_UNUSED_TAG = 0x7FFFC011


class Backend:
    """Handles one backend of one process group. This base class stands for a backend that the guard does not know.

    Do not keep instances: that would keep a destroyed group alive.

    Args:
        group: The process group.
        native: torch's backend object.
        name: What ``native.name()`` gives.
        shares_group: The group has a second backend, as ``"cpu:gloo,cuda:nccl"`` has.
    """

    recorders: ClassVar[dict[str, Recorder]] = {}
    """The names that this class handles, each with its flight recorder."""
    error_text: ClassVar[str | None] = None
    """A pattern for the ``RuntimeError`` that it raises because of other ranks or the network."""
    default_timeouts: ClassVar[tuple[float, ...]] = (1800.0,)
    """What a group has when ``new_group`` is given no timeout."""
    on_device: ClassVar[bool] = False
    """Operations queue on a device, and Python runs ahead of them."""
    counts_only_collectives: ClassVar[bool] = False
    """:meth:`entry_count` leaves out sends and receives, so it is the last collective's sequence number."""
    records_true_timeout: ClassVar[bool] = False
    """An entry has the timeout that its operation got. A hook records the one that the group was made with."""

    def __init__(self, group: dist.ProcessGroup, native: Any, name: str, *, shares_group: bool = False) -> None:
        self.group = group
        self.name = name
        self.key: str = f"{group.group_name}:{name}" if shares_group else group.group_name
        """Names the sequence of operations that this backend counts, in the same way on every rank."""
        self._native = native
        self._shares_group = shares_group

    @property
    def recorder(self) -> Recorder | None:
        """The recorder that shows this backend's operations in flight, or ``None`` if they cannot be seen."""
        return self.recorders[self.name] if self.why_unseen() is None else None

    @property
    def timeouts_are_catchable(self) -> bool:
        """Whether a timeout raises an error that the program can catch, and does not end the process."""
        return True

    def why_unseen(self) -> str | None:
        """Say why the guard cannot see operations in flight here, or return ``None`` if it can."""
        recorder = self.recorders.get(self.name)
        if recorder is None:
            return f"the guard does not know the {self.name} backend"
        if recorder.readable:
            return None
        if not recorder.exists:
            return f"torch {torch.__version__} has no flight recorder for {self.name}"
        if not flight_recorder.is_on():
            return f"torch's flight recorder is off (set {flight_recorder.VARIABLE}=2000 before the job starts)"
        return f"the record of {self.name}'s operations cannot be read"

    def why_not_extended(self) -> str | None:
        """Say why this backend's timeout is left alone, and what that means. ``None`` if it can be extended."""
        if cause := self.why_unseen():
            return (
                f"{cause}, so the guard leaves {self.name}'s timeouts alone. A slow rank will time out as it would "
                "unguarded, and ranks that diverge are ended only at their timeout."
            )
        return None

    def get_timeout(self) -> float | None:
        """Return the timeout of operations enqueued from now on, or ``None`` if it is not known."""
        return float(self._native.options._timeout.total_seconds()) if self.recorders else None

    def set_timeout(self, seconds: float) -> None:
        """Set the timeout of operations enqueued from now on. One in flight keeps its own."""
        setter = getattr(self._native, "set_timeout", None) or self._native._set_default_timeout
        setter(timedelta(seconds=seconds))

    def entry_count(self) -> int | None:
        """Return how many operations this rank has entered, or ``None`` if the backend does not count them."""
        if not self.recorders:
            return None
        counter: Any = self._native if self._shares_group else self.group
        return int(counter._get_sequence_number_for_group())

    def time_out(self) -> None:
        """Make the operations in flight fail with a timeout's error, if the backend can. That breaks the group."""

    def _is_hooked(self) -> bool:
        """Return whether the hook that feeds the recorder is on this group.

        From torch 2.15, a group without it is not recorded.
        """
        hooks = getattr(c10d._world, "pg_flight_recorder_hooks", None)
        return hooks is not None and self.group in hooks


class Gloo(Backend):
    """Handles gloo, on which a thread waits for its operation, unless it asked for an asynchronous one."""

    recorders: ClassVar = {"gloo": Recorder("gloo", "_dump_fr_trace")}
    error_text = r"gloo[/\\]|\[Rank \d+\]: Rank|monitoredBarrier|Application timeout"

    @staticmethod
    def takes_timeouts() -> bool:
        """Whether this torch can change a gloo group's timeout. Older releases keep the one that it was made with."""
        return hasattr(dist.ProcessGroup, "set_timeout")

    def why_not_extended(self) -> str | None:
        if self.takes_timeouts():
            return super().why_not_extended()
        unseen = f" Also, {cause}, so ranks that diverge are ended only then." if (cause := self.why_unseen()) else ""
        return (
            f"torch {torch.__version__} cannot change gloo's timeouts, so a slow rank will time out as it would "
            f"unguarded.{unseen}"
        )

    def time_out(self) -> None:
        # gloo has no abort, but any timeout closes all of a group's connections. So let a receive time out.
        with suppress(RuntimeError):
            peer = (self.group.rank() + 1) % self.group.size()
            self._native.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Nccl(Backend):
    """Handles classic NCCL, whose watchdog thread retires the recorder's entries and ends the process on a timeout."""

    recorders: ClassVar = dict.fromkeys(["nccl", "nccl-legacy"], NcclRecorder("nccl", "_dump_nccl_trace"))
    error_text = r"NCCL (error|communicator)|Watchdog caught collective operation timeout"
    default_timeouts = (600.0, 1800.0)
    on_device = True
    counts_only_collectives = True
    records_true_timeout = True

    @property
    def timeouts_are_catchable(self) -> bool:
        return _blocking_wait() is not None

    def why_unseen(self) -> str | None:
        if variable := _blocking_wait():
            return f"{variable} removes the thread that records when NCCL's operations end"
        return super().why_unseen()


class Nccl2(Nccl):
    """Handles torch's second implementation of NCCL, which is recorded through a hook and raises ``RuntimeError``."""

    recorders: ClassVar = {name: Recorder(name, "_dump_fr_trace", backend=name) for name in ("nccl2", "nccl-lazy")}
    error_text = r"NCCL (operation timed out|Async Error|[A-Za-z]+ failed)"
    counts_only_collectives = False
    records_true_timeout = False

    @property
    def timeouts_are_catchable(self) -> bool:
        return True

    def why_unseen(self) -> str | None:
        if flight_recorder.is_on() and not self._is_hooked():
            return f"torch {torch.__version__} has no flight recorder for {self.name}"
        return super().why_unseen()

    def entry_count(self) -> int | None:
        return None  # nccl-lazy has no counter, and the recorder's status shows the same movement


_KNOWN = (Gloo, Nccl, Nccl2)
_BY_NAME = {name: cls for cls in _KNOWN for name in cls.recorders}
_ERROR_TEXT = re.compile("|".join(cls.error_text for cls in _KNOWN if cls.error_text))


def of_group(group: dist.ProcessGroup) -> list[Backend]:
    """Return the backends of ``group``, under any debugging wrapper."""
    natives: dict[str, Any] = {}
    for device in group._device_types:
        wrapped = group._get_backend(device)
        native = getattr(wrapped, "wrapped_pg", wrapped)
        with suppress(RuntimeError):  # a backend need not have a name
            natives.setdefault(native.name().lower(), native)
    if not natives:  # a third party's backend that is a whole process group
        natives[group.name().lower()] = None
    return [
        (_BY_NAME.get(name, Backend) if native else Backend)(group, native, name, shares_group=len(natives) > 1)
        for name, native in natives.items()
    ]


def live() -> dict[str, Backend]:
    """Return the backends of all of this rank's process groups, by :attr:`Backend.key`."""
    return {backend.key: backend for group in process_groups.live_groups() for backend in of_group(group)}


def world_is_on_device() -> bool:
    """Whether the default group's collectives run on a GPU."""
    return any(backend.on_device for backend in of_group(process_groups.world()))


def can_be_default(backend: str, seconds: float) -> bool:
    """Whether ``seconds`` is what torch gives a group of the named backend when ``new_group`` gets no timeout."""
    return seconds in _BY_NAME.get(backend, Backend).default_timeouts


def is_backend_error(error: BaseException) -> bool:
    """Whether torch.distributed raised ``error`` because of other ranks or the network."""
    if type(error).__name__ in _ERROR_CLASSES:
        return True
    return isinstance(error, RuntimeError) and bool(_ERROR_TEXT.search(str(error)[:2000]))


def first_cause(error: BaseException) -> BaseException:
    """Return the error that started it all. A clean-up's barrier fails only because of the error before it."""
    earlier = error.__cause__ or error.__context__
    follows = is_backend_error(error) or isinstance(error, SystemExit)
    return first_cause(earlier) if follows and isinstance(earlier, Exception) else error


def _blocking_wait() -> str | None:
    """Return the variable that makes NCCL's waits block, if one is set."""
    for name in ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):
        if name in os.environ:
            return name if os.environ[name].lower() in ("1", "y", "yes", "t", "true") else None
    return None
