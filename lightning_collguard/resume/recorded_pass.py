"""Iterates over one pass of a Trainer's loader, and records enough about each fetch to make it again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lightning_collguard.resume import fingerprint
from lightning_collguard.resume.index_skip import SkippingSampler
from lightning_collguard.resume.position import StateKind
from lightning_collguard.resume.rng import RngStates
from lightning_collguard.resume.state import Position
from lightning_collguard.resume.state_reader import StateSnapshot
from lightning_collguard.resume.workers.pass_hooks import PassHooks

_FIRST_FINGERPRINTS = 3


class PassInfo(NamedTuple):
    """What is settled as a pass begins. The first three fields are those of ``PassDetails``."""

    epoch: int = 0
    cycle: int = 0
    state_kind: StateKind = StateKind.NONE
    hooks: PassHooks = PassHooks()


@dataclass(slots=True)
class FetchRecord:
    """What is known of one fetch. Number 0 stands for the start of the pass."""

    number: int = 0
    rng_before: RngStates | None = None
    values: object = None
    """A few of the batch's values or indices. They are hashed only if a checkpoint needs them."""
    digest: str | None = None
    """Their hash, for a fetch that is known from a checkpoint."""
    state_before: StateSnapshot | None = None
    state_after: StateSnapshot | None = None
    """Filled in just before the next fetch. Either snapshot may be an older one, where states are slow to take."""

    @property
    def fingerprint(self) -> str | None:
        return self.digest or (None if fingerprint.is_blank(self.values) else fingerprint.digest(self.values))


class FetchNote(NamedTuple):
    """Where a pass stood after an attempt to fetch, and the generators before that attempt."""

    last_fetch: FetchRecord
    rng_before: RngStates | None


class FetchObserver(Protocol):
    """What an :class:`EpochIterator` asks of its loader's tracker."""

    def rng_before_fetch(self) -> RngStates: ...
    def snapshot(self, info: PassInfo, batches: int) -> StateSnapshot | None: ...
    def after_fetch(self, number: int) -> None: ...


class EpochIterator:
    """What Lightning iterates over in place of ``iter(loader)``. Only its own methods write its fields.

    Args:
        observer: The loader's tracker.
        info: Of this pass.
        rng_at_worker_start: Given only if persistent workers were started in an earlier pass.
        rng_at_iter: The generators' states just before ``iter(loader)``.
        previous_pass_state: The loader's state before the last fetch of the previous pass.
    """

    def __init__(
        self,
        observer: FetchObserver,
        info: PassInfo,
        *,
        rng_at_worker_start: RngStates | None = None,
        rng_at_iter: RngStates | None = None,
        previous_pass_state: StateSnapshot | None = None,
    ) -> None:
        self.info = info
        self.rng_at_worker_start = rng_at_worker_start
        self.rng_at_iter = rng_at_iter
        self.rng_at_first_fetch: RngStates | None = None
        self.rng_at_latest_attempt: RngStates | None = None
        """Before the latest fetch, even if that found the end."""
        self.previous_pass_state = previous_pass_state
        self.last_fetch = FetchRecord()
        self.first_fingerprints: list[str] = []
        self.ended = False
        self._observer = observer
        self._iterator: Iterator[Any] = iter(())
        self._sampler: SkippingSampler | None = None
        self._put_back: list[object] = []

    @classmethod
    def at(
        cls, position: Position, observer: FetchObserver, info: PassInfo, snapshot: StateSnapshot | None
    ) -> EpochIterator:
        """Return a pass whose records are those of ``position``. The caller brings the loader itself there."""
        resumed = cls(
            observer,
            info,
            rng_at_worker_start=position.rng_at_worker_start,
            rng_at_iter=position.rng_at_iter,
            previous_pass_state=snapshot if position.state_is_from_previous_pass else None,
        )
        resumed.rng_at_first_fetch = position.rng_at_first_fetch
        resumed.first_fingerprints = list(position.details.first_fingerprints) if position.details else []
        resumed.ended = position.ended
        resumed.last_fetch = FetchRecord(
            position.fetched,
            position.rng_at_last_fetch,
            digest=position.fingerprint,
            state_before=snapshot,
            state_after=snapshot,
        )
        return resumed

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as an empty iterator: a spawned worker may be handed a dataset that refers to the Trainer."""
        return (iter, ((),))

    def __iter__(self) -> EpochIterator:
        return self

    def __next__(self) -> Any:
        if self._put_back:
            return self._put_back.pop()
        previous = self.last_fetch
        rng = self.rng_at_latest_attempt = self._observer.rng_before_fetch()
        info = self.info
        if info.state_kind is not StateKind.NONE and not self.ended:
            snapshot = self._observer.snapshot(info, previous.number)
            previous.state_after = snapshot or previous.state_after or previous.state_before
        if previous.number == 0:
            self.rng_at_first_fetch = rng
        try:
            if info.hooks.in_every_fetch:
                with info.hooks.active():
                    batch = next(self._iterator)
            else:
                batch = next(self._iterator)
        except StopIteration:
            self.ended = True
            raise
        number = previous.number + 1
        self.last_fetch = FetchRecord(number, rng, self.sample_values(batch, number), state_before=previous.state_after)
        if number <= _FIRST_FINGERPRINTS and len(self.first_fingerprints) == previous.number:
            self.first_fingerprints.extend(filter(None, [self.last_fetch.fingerprint]))
        self._observer.after_fetch(number)
        return batch

    def note_fetch(self) -> FetchNote:
        """Return what ``even_batches`` is to keep with the batch that it has just fetched."""
        return FetchNote(self.last_fetch, self.rng_at_latest_attempt)

    def attach(self, iterator: Iterator[Any], sampler: SkippingSampler | None) -> None:
        """Take the batches from ``iterator`` from now on. ``sampler`` knows their indices, if they have any."""
        self._iterator = iterator
        self._sampler = sampler

    def put_back(self, batch: object) -> None:
        """Make ``batch`` the next one. It is the last that was fetched, and has not been trained on."""
        self._put_back.append(batch)

    def release(self) -> None:
        """Yield nothing more, and let go of the loader's iterator."""
        self._iterator = iter(())
        self._put_back = []

    def sample_values(self, batch: object, number: int, *, objects: bool = True) -> object:
        """Return what identifies batch ``number``: some of its indices, or for a stream some of its values."""
        try:
            source = batch if self._sampler is None else self._sampler.indices_of(number)
            return fingerprint.sample_values(source, objects=objects)
        except Exception:  # an exotic batch goes unrecognised, and training goes on
            return None
