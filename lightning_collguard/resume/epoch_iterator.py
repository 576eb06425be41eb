"""One pass over a loader, and a place in it that a checkpoint can hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_collguard.compat import loader_control
from lightning_collguard.resume import fingerprint, serialization
from lightning_collguard.resume.index_skip import SkippingSampler
from lightning_collguard.resume.rng import RngStates
from lightning_collguard.resume.state import Position

if TYPE_CHECKING:
    from lightning_collguard.resume.loader_tracker import LoaderTracker

Snapshot = tuple[int, Any]
"""A count of batches, and the loader's state after that many."""


@dataclass
class FetchRecord:
    """One fetch."""

    number: int = 0
    draws: RngStates | None = None
    seen: Any = None
    digest: str | None = None
    before: Snapshot | None = None
    after: Snapshot | None = None


class EpochIterator:
    """An iterator over one pass of a loader."""

    def __init__(
        self, tracker: LoaderTracker, birth: RngStates | None, opening: RngStates | None, prior: Snapshot | None = None
    ) -> None:
        """``prior``: the loader's state before the last fetch of the previous pass."""
        self.prior = prior
        self._tracker, self.birth, self.opening = tracker, birth, opening
        self.first: RngStates | None = None
        self.iterator: Iterator[Any] = iter(())
        self.tap: SkippingSampler | None = None
        self.mark, self.ended = FetchRecord(), False
        self.held: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return (iter, ((),))  # a spawned worker may be handed a dataset that refers to the Trainer

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> Any:
        if self.held:
            return self.held.pop()
        tracker, last = self._tracker, self.mark
        draws, tracker.just_captured = tracker.just_captured or tracker.sources.capture(), None
        if not self.ended:
            last.after = tracker.snapshot(last.number) or last.after or last.before
        if not last.number:
            self.first = draws
        try:
            batch = next(self.iterator)
        except StopIteration:
            self.ended = True
            raise
        self.mark = FetchRecord(last.number + 1, draws, self.sample_values(batch, last.number + 1), before=last.after)
        if not last.number:
            tracker.sources.search()
        tracker.check_workers()
        return batch

    def sample_values(self, batch: Any, number: int) -> Any:
        try:
            return fingerprint.sample_values(self.tap.indices_of(number) if self.tap else batch)
        except Exception:  # an exotic batch goes unrecognised, and training goes on
            return None


@dataclass(frozen=True)
class Cursor:
    """A place in a pass. Taking one costs next to nothing; what a checkpoint needs is worked out later."""

    tracker: LoaderTracker
    current: EpochIterator
    mark: FetchRecord
    ended: bool
    draws: RngStates

    def position(self, *, pending: bool, over: bool, flaw: Callable[[str], None]) -> Position:
        tracker, current, mark = self.tracker, self.current, self.mark
        pending = pending and not self.ended
        if not self.ended and (pending or over):
            # Making the last fetch again leaves the loader just as it was, with its generator suspended.
            snapshot = mark.before or mark.after
        elif tracker.current is current and current.mark is mark and not self.ended:
            snapshot = tracker.snapshot(mark.number, force=True)
        else:
            snapshot = mark.after or mark.before
        # Before a first fetch, many loaders still show the state at which their previous pass ended.
        from_prior = snapshot is not None and snapshot[0] == 0 and current.prior is not None
        if from_prior and current.prior:
            snapshot = (0, current.prior[1])
        state = None
        try:
            state = snapshot and serialization.pack(snapshot[1])
        except TypeError as error:
            flaw(
                f"a loader's state_dict() held {error}, and only plain data, "
                "arrays and tensors can be kept for each rank"
            )
        except serialization.TooLargeError as error:
            flaw(f"a loader's state_dict() could not be kept for each rank: {error}")
        return Position(
            count=mark.number,
            pending=pending,
            ended=self.ended,
            **describe(tracker.loader),
            birth=current.birth,
            opening=current.opening,
            first=current.first,
            before=mark.draws,
            now=self.draws,
            fingerprint=mark.digest or (None if mark.seen is None else fingerprint.digest(mark.seen)),
            state=state,
            state_at=snapshot[0] if snapshot and state else 0,
            state_is_prior=from_prior,
        )


def describe(loader: Any) -> dict[str, Any]:
    """What must stay the same for a count of batches to mean the same."""
    found = {"length": None, "batch_size": getattr(loader, "batch_size", None), "workers": None}
    if found["batch_size"] is None:
        found["batch_size"] = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    try:
        found["length"] = len(getattr(loader, "dataset", loader))
    except Exception:
        found["length"] = None
    if not loader_control.is_indexed(loader):
        found["workers"] = getattr(loader, "num_workers", None)
    return {name: value if type(value) is int else None for name, value in found.items()}
