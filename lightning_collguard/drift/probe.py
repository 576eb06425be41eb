"""Take fingerprints of what should be equal on all ranks. That calls no collective, and waits for no device."""

from __future__ import annotations

import functools
import time
import weakref
import zlib
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from torch.nn import Module

from lightning_collguard._internals.utils.classes import is_a
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.text import to_spans
from lightning_collguard.drift.fingerprints import BATCHES_COMPARED, Fingerprints, Moment, Series
from lightning_collguard.drift.logged_values import KeyLog
from lightning_collguard.drift.optimizer_series import OptimizerSeries
from lightning_collguard.drift.replicas import Models
from lightning_collguard.guarding.probes import summaries
from lightning_collguard.guarding.probes.activity import Activity

P = ParamSpec("P")

_MAX_SERIES = 3
_MAX_LOADERS = 4
_MAX_NAME_CHARS = 120


def _harmless(method: Callable[Concatenate[DriftProbe, P], None]) -> Callable[Concatenate[DriftProbe, P], None]:
    """Make an error in ``method`` switch the probe off, with one warning."""

    @functools.wraps(method)
    def call(self: DriftProbe, /, *args: P.args, **kwargs: P.kwargs) -> None:
        if self.is_on:
            try:
                method(self, *args, **kwargs)
            except Exception:
                self.is_on = False
                with warn_on_error("cannot compare the replicas, so drift will go unreported"):
                    raise

    return call


class DriftProbe:
    """Takes one rank's fingerprints. The training thread calls it, and the sampling thread only reads ``latest``."""

    def __init__(self, activity: Activity, world_size: int) -> None:
        self.latest = Fingerprints()
        self.is_on = world_size > 1
        self.models = Models()
        self.monitored = ""
        """The logged key that a Trainer's ``ReduceLROnPlateau`` follows."""
        self.backward_passes = 0
        """This counts the backward passes of a Trainer's strategy. It does not see a plain ``loss.backward()``."""
        self._activity = activity
        self._world_size = world_size
        self._max_entries = min(max(8192 // world_size, 16), 512)
        """How many parameters and keys a message may hold. The leader has to read one from each rank."""
        self._version = time.time_ns() // 1000  # differs from that of an earlier monitor
        self._run = 0
        self._by_optimizer: weakref.WeakKeyDictionary[Any, OptimizerSeries | None] = weakref.WeakKeyDictionary()
        self._series: deque[OptimizerSeries] = deque(maxlen=_MAX_SERIES)
        self._alike: Counter[int] = Counter()
        """How many optimizers of this run have had the same parameters."""
        self._updated: set[OptimizerSeries] = set()
        """These series have had an update in this step, and are to be sampled when it ends."""
        self._sampled: set[OptimizerSeries] = set()
        """These series have been sampled after an update, and are to be sampled again before the next batch."""
        self._key_logs: dict[bool, KeyLog] = {}
        self._key_logs_run = 0
        self._wants_batches = False
        self._last_batches: dict[int, object] = {}
        """Each loader's latest batch since the last update, while the first few are being compared."""
        self._loader = 0
        self._in_a_row = 0
        """How many batches ``_loader`` has given since the last update, with none from another in between."""
        self._training_loader = 0

    def begin_run(self, number: int) -> None:
        """Begin a Trainer call or a Fabric. Every rank gives it the same ``number``."""
        self._run = number
        self._alike.clear()
        self.monitored = ""

    @_harmless
    def add_model(self, model: Module) -> None:
        """Note a model that the strategy has just wrapped or sharded."""
        self.models.add(model)
        self._wants_batches = True

    def fetched(self, loader: int, batch: object) -> None:
        """Note a batch from the loader with the id ``loader``. This runs for every batch."""
        self._in_a_row = self._in_a_row + 1 if loader == self._loader else 1
        self._loader = loader
        if self._wants_batches and (len(self._last_batches) < _MAX_LOADERS or loader in self._last_batches):
            self._last_batches[loader] = batch

    def loader_ended(self, loader: int) -> None:
        """Note that a loader has run out. If it fed the last update, a Fabric's epoch is over."""
        self._last_batches.pop(loader, None)
        if loader == self._training_loader:
            self._training_loader = 0
            for series in self._used_in_epoch():
                series.end_epoch(is_last=False)
            self.epoch_ended()

    def after_step(self) -> None:
        """Sample the weights that this step has updated, if a check is due. This runs in every step."""
        if self._updated:
            self._sample_updated()

    def before_fetch(self) -> None:
        """Sample the weights between two batches, if a check is due. This runs for every batch."""
        if self._sampled:
            self._sample_between_batches()

    @_harmless
    def before_update(self, optimizer: object, strategy: object, forward_is_done: bool) -> None:
        """Count an optimizer's update, and take a check if one is due. This runs in every step."""
        try:
            series = self._by_optimizer[optimizer]
        except KeyError:
            series = self._by_optimizer[optimizer] = self._new_series(optimizer, strategy)
        if series is not None:
            series.batches += self._in_a_row
            if series.message.is_manual:
                series.missed_backward |= series.backward_passes == self.backward_passes
                series.backward_passes = self.backward_passes
            self._sampled.discard(series)
            is_due = series.is_due or not series.updates % series.schedule.stride
            if (is_due or series.unread or self._wants_batches) and not summaries.is_capturing():
                self._check_and_read(series, is_due=is_due)
            for wrapper in series.replicas.wrappers:
                wrapper.note_update(forward_is_done=forward_is_done)
            series.updates += 1
            if series.is_sample_due:
                self._updated.add(series)
        elif self._wants_batches:
            self._last_batches.clear()
        self._training_loader = self._loader
        self._in_a_row = 0

    @_harmless
    def after_last_batch(self, *, is_last: bool) -> None:
        """Sample the weights after a Trainer's last batch, before hooks can change them.

        Args:
            is_last: No epoch follows this one.
        """
        for series in self._used_in_epoch():
            if series.end_epoch(is_last=is_last) and series not in self._sampled:
                series.sample(Moment.AFTER_UPDATE)
                self._sampled.add(series)

    @_harmless
    def epoch_ended(self) -> None:
        """Check each optimizer that this epoch has used, if the epoch is one of those that are checked."""
        for series in self._series:
            series.check_at_epoch_end(self._activity.global_step())
        self._read()

    def loaded(self) -> None:
        """Have each optimizer's next update checked, since a checkpoint has been loaded."""
        for series in self._series:
            series.is_due = series.has_loaded = True

    @_harmless
    def synced(self, key: str, for_epoch: bool) -> None:
        """Note that a Trainer is about to reduce the logged value ``key``."""
        if self._key_logs_run != self._run:
            self._key_logs_run = self._run
            self._key_logs = {}
        if (log := self._key_logs.get(for_epoch)) is None:
            name, activity = f"{self._run}/{'epoch' if for_epoch else 'step'}", self._activity
            log = KeyLog(name, self._world_size, self._max_entries, lambda: activity.global_step())
            self._key_logs[for_epoch] = log
        if log.add(key):
            self._publish()

    @_harmless
    def end_run(self) -> None:
        """Publish what has not been published yet, and let go of any batch."""
        self._wants_batches = False
        self._last_batches.clear()
        self._updated.clear()
        self._sampled.clear()
        for series in self._series:  # the script may now change a finished model on one rank
            series.updates_before_epoch = series.updates
        for log in self._key_logs.values():
            log.close()
        if not self._read() and self._key_logs_run == self._run and self._key_logs:
            self._publish()

    def _used_in_epoch(self) -> list[OptimizerSeries]:
        return [series for series in self._series if series.updates > series.updates_before_epoch]

    @_harmless
    def _sample_updated(self) -> None:
        updated, self._updated = self._updated, set()
        for series in () if summaries.is_capturing() else updated:
            series.is_due = True
            series.sample(Moment.AFTER_UPDATE)
            self._sampled.add(series)

    @_harmless
    def _sample_between_batches(self) -> None:
        sampled, self._sampled = self._sampled, set()
        for series in () if summaries.is_capturing() else sampled:
            series.sample(Moment.BETWEEN_BATCHES)

    def _check_and_read(self, series: OptimizerSeries, *, is_due: bool) -> None:
        if is_due:
            series.check_before_update(self._activity.global_step())
        if self._wants_batches:
            # Not the first update's, since a validation may have come before it.
            if 0 < series.updates <= BATCHES_COMPARED and self._last_batches:
                series.add_batch(list(self._last_batches.values()))
            self._wants_batches = series.updates < BATCHES_COMPARED
            self._last_batches.clear()
        self._read()

    def _new_series(self, optimizer: object, strategy: Any) -> OptimizerSeries | None:
        replicas = self.models.replicas_of(optimizer, strategy, self._max_entries)
        if replicas is None or len(replicas.members) < 2:
            return None
        identity = zlib.crc32(replicas.identity.encode(errors="replace"))
        self._alike[identity] += 1
        module = getattr(strategy, "lightning_module", None)
        blank = Series(
            name=f"{self._run}/{identity}/{self._alike[identity]}",
            members=to_spans(replicas.members),
            part=replicas.part,
            parameters=tuple(name.replace("_orig_mod.", "")[-_MAX_NAME_CHARS:] for name in replicas.names),
            monitored=self.monitored[:_MAX_NAME_CHARS],
            in_trainer=module is not None,
            is_manual=not getattr(module, "automatic_optimization", True),
            follows_loss=is_a(optimizer, "LBFGS"),
            data_rank=(strategy.distributed_sampler_kwargs or {}).get("rank", 0),
        )
        self._series.append(series := OptimizerSeries(blank, optimizer, replicas, self._world_size))
        return series

    def _read(self) -> bool:
        """Publish the numbers that have arrived, and return whether there were any."""
        if changed := [series for series in self._series if series.read()]:
            self._publish()
        return bool(changed)

    def _publish(self) -> None:
        self._version += 1
        keys = tuple(record for log in self._key_logs.values() for record in log.records)
        self.latest = Fingerprints(self._version, tuple(series.message for series in self._series), keys)
