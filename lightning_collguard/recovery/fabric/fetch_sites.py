"""Tells whether a fetch is the first thing that a Fabric loop's body does. A resumed script begins at its top."""

from __future__ import annotations

import dis
import inspect
import sys
import traceback
from collections import Counter
from types import FrameType

from torch.optim import Optimizer

from lightning_collguard.recovery.fabric.fabric_job import FabricJob
from lightning_collguard.resume import rng

_FOR_ITER = dis.opmap["FOR_ITER"]
_STEPS_WATCHED = 3
"""Reading the generators is too slow to do at every update."""


class FetchSites:
    """Watches where a loop fetches.

    A ``for`` statement fetches at the top of its body. For ``next()``, the loop's behaviour has to show that.
    """

    def __init__(self, job: FabricJob) -> None:
        self._job = job
        self._first_sites: set[object] = set()
        self._optimizers = set(job.optimizers())
        self._stepped: Counter[Optimizer] = Counter()
        self._take_turns = False
        self._at_top: rng.RngStates | None = None
        self._generators: rng.RngStates | None = None
        """The generators' states at the last update."""
        self._steps_with_draws: int | None = 0
        """``None`` once a step has shown that nothing is drawn between its update and the next fetch."""

    def watch_draws_from_here(self) -> None:
        """Note the generators where a loop's body begins, until it is known if the loop draws before it fetches."""
        if self._at_top is not None:  # a whole step has fetched nothing
            self._job.draws_before_fetch, self._at_top = False, None
        elif self._job.draws_before_fetch is None:
            self._at_top = rng.capture_global(self._job.strategy.root_device)

    def note_draws(self, *, is_first_in_body: bool) -> None:
        """Say that the loop has come to its loader. It draws before that if it does so in both of its first steps."""
        before, self._at_top = self._at_top, None
        if before is not None:
            has_drawn = rng.changed_since(before, rng.capture_global(self._job.strategy.root_device))
            if not (has_drawn and is_first_in_body and _site() is not None):
                self._job.draws_before_fetch = False
            elif self._job.is_stepped_by_hand:
                self._job.draws_before_fetch = True

    def note_first_step(self) -> None:
        """Note a fetch that the first step makes."""
        self._first_sites.add(_site())

    def on_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            self._stepped[optimizer] += 1
        if self._steps_with_draws is not None and self._steps_with_draws < _STEPS_WATCHED:
            self._generators = rng.capture_global(self._job.strategy.root_device)

    def begin_step(self) -> None:
        self._stepped.clear()

    def why_not_at_top(self, *, follows_end: bool) -> str:
        """Say why the fetch that is being made, the first after an update, may be in the middle of the loop's body."""
        before, self._generators = self._generators, None
        if (site := _site()) is None:
            self._steps_with_draws = None
            return ""
        if site not in self._first_sites and not follows_end:
            return "it fetches in several places, with updates between them"
        if len(self._optimizers) > 1 and self._stepped:
            self._take_turns |= len(set(self._stepped.values())) > 1 or (
                len(self._stepped) < len(self._optimizers) and max(self._stepped.values()) > 1
            )
            if self._take_turns or len(self._stepped) < len(self._optimizers):
                return "its optimizers take turns, with fetches between them"
        if before is not None and self._steps_with_draws is not None and not follows_end:
            has_drawn = rng.changed_since(before, rng.capture_global(self._job.strategy.root_device))
            self._steps_with_draws = self._steps_with_draws + 1 if has_drawn else None
        return "it draws random numbers between an update and the next fetch" if self._steps_with_draws else ""


def users_frames() -> list[FrameType]:
    """Return the frames of the calls that lead here, apart from this package's."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame for frame in frames if not frame.f_globals.get("__name__", "").startswith("lightning_collguard.")]


def _site() -> tuple[object, ...] | None:
    """Return the calls in the user's code that lead to this fetch; ``None`` if a ``for`` statement makes it."""
    frames = [frame for frame in users_frames() if not frame.f_code.co_flags & inspect.CO_GENERATOR]
    if any(frame.f_code.co_code[frame.f_lasti] == _FOR_ITER for frame in frames):
        return None
    return tuple((frame.f_code, frame.f_lineno) for frame in frames)
