"""Following one of a Trainer's loaders, so that it can say where it stands and be put back there."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from types import GeneratorType
from typing import Any

from lightning_collguard.compat import loader_control, third_party_loaders
from lightning_collguard.probes.activity import Task
from lightning_collguard.resume import fingerprint, progress, skip
from lightning_collguard.resume.epoch_iterator import Cursor, EpochIterator, FetchRecord, Snapshot
from lightning_collguard.resume.rng import RngSources, RngStates, capture_global, restore_global
from lightning_collguard.resume.state import Position
from lightning_collguard.resume.worker_skip import SkipInWorker
from lightning_collguard.utils.log import warn_on_error

Flaw = Callable[[str, str], None]

_CHEAP, _IN_A_ROW = 0.001, 3
"""A ``state_dict()`` that keeps taking longer is called only where a checkpoint is likely to need it."""
_AUGMENTED = (
    "the loader's workers draw random numbers, and {}. "
    "The samples are the right ones, but their augmentation differs. {}"
)
_REORDERED = (
    "batch {:,} is not the one that the checkpoint recorded, so the data or its order has changed, and the rest of "
    "this epoch may repeat or miss samples. Check the dataset's files and seeds; a shuffle needs a seeded generator of "
    "its own"
)


class LoaderTracker:
    """Stands in for a loader inside Lightning's ``CombinedLoader`` iterator. The user never sees it."""

    def __init__(self, loader: Any, flaw: Flaw) -> None:
        self.loader, self._flaw = loader, flaw
        self.sources = RngSources(loader)
        self.current = EpochIterator(self, None, None)
        self.careful = True
        """The next fetch may be one that a checkpoint has to make again."""
        self.just_captured: RngStates | None = None
        """Spares the next fetch the tenth of a millisecond that reading every generator takes."""
        self.resuming = False
        """``iter()`` hands out the pass that ``resume`` has prepared."""
        self._stateful, self._dear_calls = third_party_loaders.is_stateful(loader), 0
        self._birth: RngStates | None = None
        self._restored = False
        self._suspended: Iterator[Any] | None = None
        """Kept, because closing a generator would run its clean-up."""
        self._watched: tuple[SkipInWorker, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (tuple, ())

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> EpochIterator:
        if self.resuming:
            return self.current
        if self._restored:
            self._restored = False
            third_party_loaders.forget_restore(self.loader)
        self.sources.search()
        opening = self.sources.capture()
        reused = loader_control.has_live_workers(self.loader)
        self._birth = self._birth if reused else opening
        way = skip.Replay(self.loader, 0, Task(""))
        way.open()
        ended, mark = self.current.ended, self.current.mark
        self.release()
        self.current = EpochIterator(
            self, self._birth if reused else None, opening, mark.after if ended else mark.before
        )
        self.current.iterator, self.current.tap = way.iterator, way.tap
        return self.current

    def release(self) -> None:
        """Let go of the pass's iterator as Lightning does, which is what stops its workers."""
        self.current.iterator, self.current.held, self._suspended = iter(()), [], None

    def cursor(self) -> Cursor:
        return Cursor(self, self.current, self.current.mark, self.current.ended, self.sources.own())

    def snapshot(self, count: int, *, force: bool = False) -> Snapshot | None:
        if not self._stateful or not (force or self.careful or count < 2 or self._dear_calls < _IN_A_ROW):
            return None
        with warn_on_error("cannot read a loader's state_dict(), so a resume will replay that loader"):
            started = time.thread_time()
            state = deepcopy(self.loader.state_dict())
            self._dear_calls = self._dear_calls + 1 if time.thread_time() - started > _CHEAP else 0
            return count, state
        self._stateful = False
        return None

    def check_workers(self) -> None:
        if self._watched and self._watched[0].drew:
            self._flaw("augmented", self._watched[1])
            self._watched = None

    def resume(self, position: Position, state: Any, *, over: bool, replay: bool, name: str) -> None:
        """Bring the loader to ``position``. ``over``: its pass will yield no more. ``state``: its own, or ``None``."""
        loader, count = self.loader, position.count
        self.resuming = True
        current = self.current = EpochIterator(self, position.birth, position.opening)
        self._birth, current.first, current.ended = position.birth or position.opening, position.first, position.ended
        start = position.state_at if state is not None else 0
        snapshot = None if state is None else (start, deepcopy(state))
        current.prior = snapshot if position.state_is_prior else None
        current.mark = FetchRecord(count, position.before, None, position.fingerprint, snapshot, snapshot)
        idle = state is None and (over or position.ended)
        # A stream's last batch is fetched again, to be recognised.
        again = count > start and (position.pending or replay or not loader_control.is_indexed(loader))
        todo = 0 if idle else count - start - again
        missed = loader_control.keeps_workers(loader) and (position.birth is not None or idle)
        with progress.skipping(name, todo) as task:
            way = skip.choose(loader, todo, task, replay=replay, new_workers=missed)
            with way.starting():
                if missed:
                    self.sources.restore(self._birth)
                    loader_control.start_workers(loader)
                if not idle:
                    self._open(way, position, state)
            if way.briefing is not None:
                self._watched = (way.briefing, _AUGMENTED.format(*_why_augmented(missed)))
            if not idle:
                self._reach(way, position, again, over)
                note = f"{count:,} batches {way.verb}\n{way.hint}"
                if state is not None:
                    note = f"loader state restored at batch {start:,}" + (f", {todo:,} more replayed" if todo else "")
                task.note = note if count > position.pending and not over else ""

    def _open(self, way: skip.Replay, position: Position, state: Any) -> None:
        self.sources.restore(position.opening)
        if state is not None:
            self.loader.load_state_dict(state)
            self._restored = not position.state_is_prior
            if position.state_is_prior:
                self._suspended = iter(self.loader)
                next(self._suspended, None)
                third_party_loaders.forget_restore(self.loader)
                self.sources.restore(position.opening)
        way.open()
        self.current.iterator, self.current.tap = way.iterator, way.tap
        if state is None or position.state_is_prior:
            self.sources.restore(position.first)
        elif isinstance(way.iterator, GeneratorType) and position.first and position.state_at:
            self.current.iterator = way.iterator = _started_with(position.first, way.iterator)

    def _reach(self, way: skip.Replay, position: Position, again: bool, over: bool) -> None:
        current, batch = self.current, None
        short = way.run() < way.batches
        if again and not short:
            self.sources.restore(position.before)
            batch = next(way.iterator, self)
            short = batch is self
            current.held += [batch] if position.pending and not short and not over else []
        if short:
            self._flaw(
                "short", f"the loader ended before batch {position.count:,}, so training goes on with the next epoch"
            )
        elif position.fingerprint and (again or way.tap):
            self.check_workers()
            if fingerprint.digest(current.sample_values(batch, position.count)) != position.fingerprint:
                self._flaw("order", _REORDERED.format(position.count))
        if position.ended:
            next(way.iterator, None)
        if over:
            current.iterator, self._suspended = iter(()), way.iterator


def _started_with(draws: RngStates, generator: Iterator[Any]) -> Iterator[Any]:
    """A generator that wraps a torch loader opens that at its first fetch, and must not draw from today's generator."""

    def around(start: Callable[..., None], *args: Any) -> None:
        now = capture_global()
        restore_global(draws)
        try:
            start(*args)
        finally:
            restore_global(now)

    undo = loader_control.around_iterator_start(around)
    try:
        first = list(islice(generator, 1))
    finally:
        undo()
    while first:
        yield first.pop()
    yield from generator


def _why_augmented(missed_epochs: bool) -> tuple[str, str]:
    if missed_epochs:
        return (
            "as persistent workers they had drawn in earlier epochs",
            "It takes persistent_workers=False and replay=True",
        )
    return "the skipped batches drew none", "ExactResume(replay=True) makes every draw"
