"""Tells, as a Fabric script exits, whether the code after its last epoch's batches has run and left the state alone."""

from __future__ import annotations

from lightning_collguard._internals.compat import calls
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.checkpoints.folder import Facts
from lightning_collguard.recovery.fabric.fabric_job import FabricJob
from lightning_collguard.resume import rng

_WARNING = "cannot tell whether an epoch's end changes the state, so a resume runs it again"


class EpochEnds:
    """Compares the state from when the loader ran out with the state later on."""

    def __init__(self, job: FabricJob) -> None:
        self._job = job
        self._state: object = None
        self._generators: rng.RngStates = {}
        self._change_state = False
        """An earlier epoch's end has changed the state. One that has not was cut short, by an error that was caught."""
        self._exits_with_error = False
        self.close = calls.listen_to_sys_exit(self._on_sys_exit)

    def begin(self) -> None:
        """Note the state, of which a snapshot has been taken where the loader ran out."""
        with warn_on_error(_WARNING):
            self._state = self._job.fingerprint()
            self._generators = rng.capture_global(self._job.strategy.root_device)

    def before_pass(self) -> None:
        if self._state is not None and not self._change_state:
            self._change_state = not self._is_unchanged()

    def forget(self) -> None:
        self._state = None

    def describe(self) -> Facts:
        """Return the facts for a final checkpoint. Without ``is_epoch_end``, training has not come to its end."""
        is_unchanged = self._state is not None and self._is_unchanged()
        if self._exits_with_error or (is_unchanged and self._change_state):
            return Facts()
        device = self._job.strategy.root_device
        has_drawn = is_unchanged and bool(rng.changed_since(self._generators, rng.capture_global(device)))
        return Facts(is_epoch_end=True, epoch_is_over=is_unchanged, lacks_draws=has_drawn)

    def _is_unchanged(self) -> bool:
        with warn_on_error(_WARNING):
            return self._state == self._job.fingerprint()
        return False

    def _on_sys_exit(self, code: int | None) -> None:
        self._exits_with_error = bool(code)
