"""Drives the resume of all of a loop's training loaders, in the same steps for a Trainer and a hand-written loop."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lightning_collguard.resume import rescale
from lightning_collguard.resume.loader_tracker import LoaderTracker, RunContext
from lightning_collguard.resume.loaders import torch_loader
from lightning_collguard.resume.position import Position
from lightning_collguard.resume.progress import TASK_NAME
from lightning_collguard.resume.rng import RngStates, capture_global, restore_global
from lightning_collguard.resume.state import ResumeState

_OTHER_SEEDING = (
    "the checkpoint was saved with seed_batches={}, and this run has seed_batches={}, so the random numbers that go "
    "into its batches differ"
)


class TrackedLoaders:
    """Holds a tracker for each training loader.

    A resume calls :meth:`adapt`, then :meth:`resume`, has the loop call ``iter()`` on the trackers, and ends with
    :meth:`end_resume` and :meth:`restore_generators`.
    """

    def __init__(self, run: RunContext) -> None:
        self.trackers: list[LoaderTracker] = []
        self._run = run

    def track(self, loaders: Iterable[Iterable[Any]]) -> None:
        """Follow ``loaders``, in place of any earlier ones."""
        self.release()
        self.trackers = [LoaderTracker(loader, self._run, index) for index, loader in enumerate(loaders)]

    def release(self) -> None:
        """Let go of the loaders' iterators, which stops their workers."""
        for tracker in self.trackers:
            tracker.release()

    def adapt(self, saved: ResumeState, chosen: rescale.ChosenState, accumulate: int = 1) -> ResumeState:
        """Return ``saved`` adapted to the loaders as they are now, and warn of all that makes it inexact.

        Args:
            saved: The state in ``chosen``, or Lightning's counters if that has none.
            chosen: What this rank has made of the checkpoint.
            accumulate: The Trainer's ``accumulate_grad_batches``.
        """
        before, now = len(saved.positions), len(self.trackers)
        if before == now:
            shapes = list(map(LoaderTracker.shape_to_compare, self.trackers, saved.positions))
            target, change = rescale.fit_to_loaders(saved, shapes, chosen, accumulate)
        else:
            target = rescale.from_counters(saved, [torch_loader.length(each) for each in self.trackers], accumulate)
            change = f"there were {before} training loaders, and now there are {now}" if before else None
        self._run.notices.all_inexact([chosen.inexact_reason, change, *target.inexact_reasons])
        for position in target.positions:
            self._adopt_seed(position)
        return target

    def resume(self, target: ResumeState) -> None:
        """Bring each loader to its position. Until :meth:`end_resume`, ``iter()`` on its tracker goes on from there."""
        for index, (tracker, position) in enumerate(zip(self.trackers, target.positions, strict=True)):
            task_name = f"{TASK_NAME} of loader {index}" if len(self.trackers) > 1 else TASK_NAME
            tracker.resume(position, target.counters, task_name)

    def stay_closed(self) -> None:
        """Keep ``iter()`` on the trackers from opening their loaders, until :meth:`resume`."""
        for tracker in self.trackers:
            tracker.stay_closed()

    def end_resume(self) -> None:
        for tracker in self.trackers:
            tracker.end_resume()

    def restore_generators(self, target: ResumeState, device: torch.device | None) -> None:
        """Set the loaders' generators and the global ones. This comes last, since the earlier steps draw from them."""
        for tracker, position in zip(self.trackers, target.positions, strict=True):
            tracker.make_lazy_generators(position.rng_now or {})
            tracker.sources.restore(position.rng_now)
        restore_global(target.rng or {}, device)

    def capture_all_generators(self, device: torch.device | None) -> list[RngStates]:
        """Return the states of the global generators, and then those of each loader's own."""
        return [capture_global(device), *(tracker.own_rng() for tracker in self.trackers)]

    def restore_all_generators(self, states: list[RngStates], device: torch.device | None) -> None:
        """Undo what has been drawn since :meth:`capture_all_generators` returned ``states``."""
        for tracker, own in zip(self.trackers, states[1:], strict=False):
            tracker.sources.restore(own)
        restore_global(states[0], device)

    def _adopt_seed(self, position: Position) -> None:
        """Seed the batches as the run that saved ``position`` did, or warn that only one of the two seeds them."""
        seed, saved = self._run.seed, position.run_seed
        if position.has_details and (saved is None) != (seed is None):
            self._run.notices.inexact("seeding", _OTHER_SEEDING.format(saved is not None, seed is not None))
        if seed is not None and saved is not None:
            self._run.seed = saved
