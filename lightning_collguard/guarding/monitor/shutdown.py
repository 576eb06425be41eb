"""Ends this rank after a fatal verdict, in stages.

The rank exits without unwinding, because aborting the collective instead would hand the training thread a wrong result.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from lightning_collguard._internals.utils.exits import exit_now
from lightning_collguard._internals.utils.threads import run_in_background
from lightning_collguard.exit_codes import EXIT_CODE
from lightning_collguard.timing import ShutdownBudget


class ShutdownStage(IntEnum):
    """Says how far a rank is with ending. The stages follow in this order."""

    RUNNING = 0
    DECIDED = 1
    """The verdict is fatal. The rank prints its last lines, and stops at its next step."""
    REPORTED = 2
    """The verdict is on disk and on the screen."""
    SAVING = 3
    """The hooks run: checkpoints that are being written finish, and loggers are finalised."""
    ACKNOWLEDGED = 4
    """The rank is ready, and waits for the others, because a launcher answers the first exit by killing them."""
    EXIT = 5
    """The rank kills its workers, and the ranks of its host that cannot end themselves."""


@dataclass(frozen=True)
class SavingHook:
    """Describes work that has to be done before the rank exits. Each hook runs on a thread of its own."""

    warning: str
    """What the user loses if it fails."""
    run: Callable[[Callable[[], None]], object]
    """The work itself, which is given a function to call whenever it makes progress."""
    patience: float
    """How long it may go without calling that."""


class Rescuer(Protocol):
    """Holds the latest snapshot, and writes it when the job is in trouble."""

    def rescue_after_verdict(self, made_progress: Callable[[], None], kind: str) -> str:
        """Take part in the rescue after a verdict of this ``kind``, and return in words what came of it."""

    def has_rescued(self) -> bool:
        """Whether the rescue is already over, as it may be on a rank that has had an error."""

    def save_after_warning(self, number: int) -> None:
        """Start to write the snapshot, after the job's warning with this ``number``. This does not block."""

    def is_cheap_to_end(self) -> bool:
        """Whether ending the job for a standstill at this step would lose almost nothing."""


class Steps(Protocol):
    """Does the work of the stages. Each method may block, so each is called on a thread of its own."""

    def after_decision(self, *, reporting: bool) -> None: ...
    def saving_hooks(self) -> Sequence[SavingHook]: ...
    def before_exit(self, silent: Collection[int], *, kills_others: bool) -> None: ...


class Shutdown:
    """Takes a rank through the stages. Any thread may tell it of events; the watchdog's :meth:`poll` moves it on.

    No method blocks, so the rank exits on time whatever the steps and hooks do.
    """

    def __init__(
        self,
        budget: ShutdownBudget,
        clock: Callable[[], float] = time.monotonic,
        start: Callable[[str, Callable[[], object]], Future[object]] = run_in_background,
        exit_process: Callable[[int], object] = exit_now,
    ) -> None:
        self.budget = budget
        self.stage = ShutdownStage.RUNNING
        """The current stage, which only :meth:`poll` changes."""
        self.steps: Steps | None = None
        self.wake = threading.Event()
        """The watchdog waits on this between two rounds."""
        self.reporting = False
        """This rank prints the verdict."""
        self.quiet = False
        """This rank has printed its last line."""
        self.printing_error = threading.RLock()
        """This lock is held while ``sys.excepthook`` runs, so that the rank does not fall silent in the middle of a
        traceback.
        """
        self.all_acknowledged = False
        self.store_answers = True
        self.exit_code = EXIT_CODE
        self.has_verdict = True
        self._clock = clock
        self._start = start
        self._exit_process = exit_process
        self._decided_at: float | None = None
        self._report: tuple[Collection[int], bool] | None = None
        self._entered_at = 0.0
        self._hooks: list[tuple[SavingHook, Future[object]]] = []
        self._hook_progress: dict[int, float] = {}
        self._progress_at = -math.inf
        """When a hook last made progress, on this rank or on another."""
        self._peers_until = -math.inf
        self._last_step: Future[object] | None = None

    @property
    def begun(self) -> bool:
        """Whether the job is being ended."""
        return self._decided_at is not None

    def decide(self, *, reporting: bool) -> None:
        """Begin to end the rank. With ``reporting``, this rank prints the verdict. A second call does nothing."""
        if self._decided_at is None:
            self.reporting = reporting
            self._decided_at = self._clock()
            self.wake.set()

    def stop_without_verdict(self, code: int) -> None:
        """End the rank with ``code``, unless a verdict is already ending it. Every rank decides that for itself."""
        if not self.begun:
            self.exit_code = code
            self.has_verdict = self.store_answers = False
            self.mark_reported()
            self.decide(reporting=False)

    def mark_reported(self, silent: Collection[int] = (), *, kills_others: bool = False) -> None:
        """Say that the verdict is out.

        Args:
            silent: Ranks that have not heard of it, and that are to be killed at once if they are on this host.
            kills_others: This rank stays until its host's other ranks have gone, and kills those that do not go.
        """
        self._report = self._report or (silent, kills_others)
        self.wake.set()

    def peer_is_saving(self, patience: float) -> None:
        """Say that another rank is still saving, and will say so again within ``patience``."""
        self._progress_at = self._clock()
        self._peers_until = max(self._peers_until, self._progress_at + patience)

    def poll(self) -> None:
        """Move on through every stage that is finished or out of time."""
        while self._decided_at is not None and self._stage_is_over(self._clock(), self._decided_at):
            if self.stage is ShutdownStage.EXIT:
                self._exit_process(self.exit_code)
                return
            self._enter(ShutdownStage(self.stage + 1))

    def _stage_is_over(self, now: float, decided_at: float) -> bool:
        budget = self.budget
        # Progress of a checkpoint moves the later deadlines along, up to a cap.
        elapsed = now - min(max(decided_at, self._progress_at), decided_at + budget.longest_save)
        if self.stage is ShutdownStage.DECIDED:
            return self._report is not None or now - decided_at >= budget.reported_by
        if self.stage is ShutdownStage.SAVING:
            return elapsed >= budget.saved_by or all(
                future.done() or now - self._hook_progress[index] >= hook.patience
                for index, (hook, future) in enumerate(self._hooks)
            )
        if self.stage is ShutdownStage.ACKNOWLEDGED:
            patience = budget.silent_peer if self.store_answers else budget.silent_local_peer
            given_up = now >= max(self._entered_at + patience, self._peers_until)
            return self.all_acknowledged or given_up or elapsed >= budget.acknowledged_by
        if self.stage is ShutdownStage.EXIT:
            return self._last_step is None or self._last_step.done() or now - self._entered_at >= budget.exit
        return True

    def _enter(self, stage: ShutdownStage) -> None:
        self.stage = stage
        self._entered_at = self._clock()
        if (steps := self.steps) is None:
            return
        if stage is ShutdownStage.DECIDED:
            self._start("cannot print this rank's error", lambda: steps.after_decision(reporting=self.reporting))
        elif stage is ShutdownStage.SAVING:
            for index, hook in enumerate(steps.saving_hooks()):
                self._start_hook(index, hook)
        elif stage is ShutdownStage.EXIT:
            silent, kills_others = self._report or ((), True)
            warning = "cannot end this rank's workers"
            self._last_step = self._start(warning, lambda: steps.before_exit(silent, kills_others=kills_others))
            self._last_step.add_done_callback(lambda _: self.wake.set())  # or NCCL could set its error flag again

    def _start_hook(self, index: int, hook: SavingHook) -> None:
        def made_progress() -> None:
            self._hook_progress[index] = self._progress_at = self._clock()

        self._hook_progress[index] = self._entered_at
        self._hooks.append((hook, self._start(hook.warning, lambda: hook.run(made_progress))))
