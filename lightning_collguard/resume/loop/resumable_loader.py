"""Defines ``ResumableLoader``, which gives a hand-written training loop an exact resume."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar, cast

from lightning_collguard._internals.compat import lightning_packages
from lightning_collguard._internals.compat.imports import when_imported
from lightning_collguard._internals.compat.patches import wrap
from lightning_collguard._internals.store.gather import StoreGather, this_member
from lightning_collguard.resume import rescale, stored
from lightning_collguard.resume.loop.loop_position import LoopPosition
from lightning_collguard.resume.saving import MAX_GATHER_SECONDS, gather_entry, is_called_from

T = TypeVar("T")


class LoopObserver(Protocol):
    """Hears of a loader's passes and fetches, on the thread that iterates."""

    def before_pass(self, position: LoopPosition, batches: Iterator[Any]) -> None: ...
    def before_fetch(self, position: LoopPosition) -> None: ...
    def after_fetch(self, position: LoopPosition) -> None: ...
    def at_end(self, position: LoopPosition) -> None: ...


class ResumableLoader(Generic[T]):
    """Iterates like ``loader``, and knows its own place, so that ``fabric.save`` and ``fabric.load`` resume exactly.

    Make one on every rank, and put it in the ``state`` that you save and load. That state holds every rank's position
    and random generators. It adds no collective: in a save, rank 0 waits up to 10 s for the other ranks' state.

    A batch counts as done once it has been yielded, so save after its optimizer step. A checkpoint from after a
    ``break`` goes on with the next batch of the same epoch.

    Args:
        loader: Any iterable that can be iterated once in each epoch, usually from ``fabric.setup_dataloaders``.
        replay: Load every skipped sample, so that random augmentation in loader workers draws the same numbers too.
        seed_batches: Seed the generators before each batch is made, from the run's seed, the epoch, the rank and the
            batch. Random augmentation then resumes exactly, and no skipped sample is loaded for it.
    """

    def __init__(self, loader: Iterable[T], *, replay: bool = False, seed_batches: bool = False) -> None:
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"ResumableLoader takes a loader or another iterable, got {loader!r}.")
        if isinstance(loader, ResumableLoader):
            raise TypeError("This loader is a ResumableLoader already. Wrap it only once.")
        for name, value in (("replay", replay), ("seed_batches", seed_batches)):
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")
        self.loader = loader
        self.observer: LoopObserver | None = None
        """``recover`` sets this, to hear of passes and fetches."""
        self._options: dict[str, Any] = {"replay": replay, "seed_batches": seed_batches}
        self._gather = StoreGather("loader", this_member())
        weak_self: ResumableLoader[T] = weakref.proxy(self)  # a reference cycle would put off __del__
        self.position = LoopPosition(loader, lambda: weak_self._job, **self._options)
        """``recover`` reads and steers the loop's place through this."""
        self._pass: object | None = None
        """Identifies the iterator that may fetch."""
        _load_in_place(ResumableLoader)

    @property
    def epoch(self) -> int:
        """The epoch to run next, counted from 0. In the middle of an epoch, that epoch.

        Under ``recover``, a pass in which the loop makes no update is no epoch.

        Read it just before your epoch loop. After a checkpoint from between two epochs has been loaded, the first read
        also restores the global random state.
        """
        return self.position.read_epoch()

    def __len__(self) -> int:
        return len(cast(Sized, self.loader))

    def __bool__(self) -> bool:
        """Be true without asking for a length, which a stream lacks."""
        return True

    def __iter__(self) -> Iterator[T]:
        return _Batches(self)

    def __del__(self) -> None:
        """Let go of the loader now, so that its persistent workers do not live on until a garbage collection."""
        if hasattr(self, "position"):  # not if the arguments were refused
            self._pass = None  # or an iterator that is collected after this would use the closed position
            self.position.close()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a new wrapper of the same loader, for ranks that are spawned. Its place is in ``state_dict()``."""
        return (partial(type(self), **self._options), (self.loader,))

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save. Every rank must call it, as ``fabric.save`` does; rank 0 gets that of all ranks."""
        if is_called_from("save", "fabric.fabric"):  # every rank calls that, even if they have had unequal batches
            return self.gather_state("loader save", "")
        return self.gather_state("loader dump", None)

    def gather_state(self, series: str, moment: str | None) -> dict[str, Any]:
        """Return :meth:`state_dict`, for ``recover``. The ranks' calls match by ``moment``, or else by their place."""
        own = self.position.state()
        moment = f"{own.counters.epoch}/{own.counters.batch}" if moment is None else moment
        return gather_entry(self._job, series, moment, own, MAX_GATHER_SECONDS, f"in epoch {own.counters.epoch}")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what rank 0's :meth:`state_dict` returned. Batches are skipped when the loop asks for its first.

        Raises:
            ValueError: It is not a ``ResumableLoader``'s state, is damaged, or is from a later release.
        """
        job = self._job
        try:
            chosen = rescale.choose_from(
                stored.StoredStates.read(state_dict), job.rank, job.world_size, own_counters=True
            )
            if chosen.state is None or len(chosen.state.positions) != 1:
                raise ValueError("it is not for one loader")
        except ValueError as error:
            raise ValueError(
                f"ResumableLoader cannot use this state: {error}. It takes what a ResumableLoader's state_dict() "
                "returned. To start the data afresh, leave the loader out of the state that you load."
            ) from None
        self._pass = None
        self.position.load(chosen.state, chosen)

    @property
    def _job(self) -> StoreGather:
        """The gather that reaches the other ranks. They may have met only after this object was made."""
        if self._gather.world_size == 1 and (member := this_member()).world_size > 1:
            self._gather = StoreGather("loader", member)
        return self._gather


class _Batches(Iterator[T]):
    """Yields one epoch of a :class:`ResumableLoader`. Like Fabric's own wrapper, it begins at the first fetch."""

    def __init__(self, owner: ResumableLoader[T]) -> None:
        self._owner = owner
        self._token: object | None = None
        self._thread = 0
        self._ended = False

    def __next__(self) -> T:
        owner = self._owner
        if self._ended:
            raise StopIteration
        position, observer = owner.position, owner.observer
        if self._token is None:
            if observer is not None:
                observer.before_pass(position, self)
            position.start_pass()
            self._token = owner._pass = object()
            self._thread = threading.get_ident()
        elif self._token is not owner._pass:
            raise RuntimeError(
                "This iterator is out of date: its ResumableLoader has since loaded a state or begun another epoch. "
                "Iterate over the loader again."
            )
        if observer is not None:
            observer.before_fetch(position)
        try:
            batch = position.fetch()
        except StopIteration:
            self._ended = True
        else:
            if observer is not None:
                observer.after_fetch(position)
            return cast(T, batch)
        if observer is not None:
            observer.at_end(position)
        position.end_pass()
        raise StopIteration

    def __del__(self) -> None:
        """Note that the loop was left early, as by ``break``."""
        is_current = self._token is not None and self._token is self._owner._pass
        if is_current and not self._ended and self._thread == threading.get_ident():
            self._owner.position.leave_pass()


@functools.cache
def _load_in_place(cls: type[Any]) -> None:
    """Make ``Fabric.load`` call ``load_state_dict`` on instances of ``cls``, for every kind of checkpoint.

    From a sharded checkpoint, Fabric puts the saved dict in the object's place in ``state``, and leaves the object as
    it was. This patch stays for good, and changes nothing for other classes.
    """

    def load(
        original: Callable[..., Any], fabric: object, path: object, state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = {key: value for key, value in state.items() if isinstance(value, cls)} if isinstance(state, dict) else {}
        remainder = original(fabric, path, state, *args, **kwargs)
        for key, instance in ours.items():
            saved = state[key]
            if saved is not instance:
                state[key] = instance
                instance.load_state_dict(saved)
        return remainder

    def patch(module: ModuleType) -> None:
        wrap(module.Fabric, "load", load)

    for package in lightning_packages.FABRICS:
        when_imported(f"{package}.fabric", patch)
