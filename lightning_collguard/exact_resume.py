"""The Trainer's entrance to exact resumes."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from lightning_collguard.compat import fit_loop, hooks, launchers
from lightning_collguard.compat.callback import AnyCallback
from lightning_collguard.compat.fit_loop import FitLoopAdapter
from lightning_collguard.monitor import session
from lightning_collguard.resume import state
from lightning_collguard.resume.driver import ResumeDriver
from lightning_collguard.store.gather import StoreGather, sole_member, this_member
from lightning_collguard.utils.log import warn_on_error
from lightning_collguard.utils.text import duration, name_ranks

_PATIENCE = 10.0


class ExactResume(AnyCallback):
    """Makes a resumed run see the batches and random numbers that the interrupted one would have seen.

    Give it to the Trainer on every rank, both in the run that saves and in the one that resumes. It adds no
    collective: in a save, rank 0 waits up to 10 s for the other ranks' state.

    Args:
        replay: Load every skipped sample, so that random augmentation in loader workers draws the same numbers too.
    """

    _muted: tuple[str, ...] = ()

    def __init__(self, *, replay: bool = False) -> None:
        if not isinstance(replay, bool):
            raise TypeError(f"replay must be True or False, got {replay!r}.")
        self._replay = replay
        self._run: tuple[ResumeDriver, StoreGather] | None = None
        self._undo: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to a running ``fit``: its state, and the hooks that were muted for it."""
        state = {name: value for name, value in vars(self).items() if name not in self._muted}
        return {**state, "_run": None, "_undo": None, "_muted": ()}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        leads = next(callback for callback in trainer.callbacks if isinstance(callback, ExactResume)) is self
        if stage == "fit" and leads:
            self._stop_listening()
            self._run = None
            with warn_on_error("ExactResume does not know this Lightning's loops, so resumes will be Lightning's own"):
                loop = FitLoopAdapter(trainer)
                exchange = StoreGather("fit", this_member() if session.is_parallel(trainer.strategy) else sole_member())
                restarter = ResumeDriver(trainer, loop, exchange, replay=self._replay)
                self._undo, self._run = ExitStack(), (restarter, exchange)
                self._undo.callback(restarter.release)
                self._undo.callback(loop.listen(restarter))
                own_attributes = set(vars(self))
                self._undo.callback(hooks.mute(self))
                self._muted = tuple(vars(self).keys() - own_attributes)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop_listening()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None and self._undo is not None:
            self._run[0].stop()
            self._stop_listening()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run is not None and self._undo is not None and "loops" in checkpoint:
            self._run[0].load(checkpoint.get(state.KEY))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run is None:
            return
        restarter, exchange = self._run
        with warn_on_error("cannot keep the loaders' state in checkpoints, so they will resume inexactly"):
            if (place := restarter.bookmark()) is None:
                return
            # Ranks that have gone on are waiting in their next collective, and its timeout must outlast this wait.
            patience = min(_PATIENCE, (launchers.strategy_timeout(trainer.strategy) or float("inf")) / 4)
            moment = f"{trainer.global_step}/{place.counters.epoch}/{place.counters.stage}"
            series = "save" if fit_loop.in_save_checkpoint() else "dump"
            found = exchange.collect(series, moment, state.encode(place), patience)
            checkpoint[state.KEY] = state.entry(found, exchange.world_size)
            if exchange.rank == 0 and (missing := [rank for rank in range(exchange.world_size) if rank not in found]):
                exchange.log_once(
                    "late",
                    f"warning: {name_ranks(missing)} did not join the save at step {trainer.global_step} within "
                    f"{duration(patience)}. It goes ahead, and a resume from it will not be exact.",
                )

    def _stop_listening(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()
        self._muted = ()
