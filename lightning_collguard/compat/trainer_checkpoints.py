"""The private parts of a Trainer that ``Recovery`` needs: its loading, its signals, and its checkpoint's keys."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from lightning_collguard.compat import lightning_packages, strategies
from lightning_collguard.compat.patches import Undo, mix_into
from lightning_collguard.utils.classes import is_a

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

ChoosePath = Callable[[Any], AbstractContextManager[str | None]]


class _Chooser:
    """Holds a function on the connector, and leaves it behind when a Trainer is pickled."""

    def __init__(self, choose: ChoosePath | None = None) -> None:
        self.choose = choose

    def __reduce__(self) -> tuple[object, ...]:
        return (_Chooser, ())


class _LoadsChosenPath:
    def resume_start(self: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        proceed = super().resume_start  # type: ignore[misc]
        choose, self._collguard_chooser.choose = self._collguard_chooser.choose, None
        if choose is None:
            return proceed(checkpoint_path, *args, **kwargs)
        with choose(checkpoint_path) as path:
            if path is None:
                return proceed(checkpoint_path, *args, **kwargs)
            if kwargs.get("weights_only", args[0] if args else None) is None:
                return proceed(path, **strategies.loading_everything(proceed))
            return proceed(path, *args, **kwargs)


def choose_checkpoint(trainer: Trainer, choose: ChoosePath) -> Undo:
    """Load, once, from the path that ``choose(ckpt_path)`` gives, unless that is ``None``."""
    connector: Any = trainer._checkpoint_connector
    connector._collguard_chooser = _Chooser(choose)
    return mix_into(connector, _LoadsChosenPath)


class _LeavesSignalsAlone:
    def register_signal_handlers(self) -> None:
        """Lightning's handlers would broadcast and save from inside the handler, in the middle of a step."""


def keep_signal_handlers(trainer: Trainer) -> Undo:
    """Keep Lightning from replacing the handlers of SIGTERM and of SLURM's signal."""
    return mix_into(trainer._signal_connector, _LeavesSignalsAlone)


class LoopCounters:
    """Notes the Trainer's loop counters in a few microseconds, and later makes a checkpoint's ``loops`` of a note."""

    def __init__(self, trainer: Trainer) -> None:
        self._epoch_loop = trainer.fit_loop.epoch_loop
        names = ("validate_loop", "test_loop", "predict_loop")
        self._template = {name: getattr(trainer, name).state_dict() for name in names}
        # Not the fit loop's own state_dict(), which would ask the loaders for theirs.
        fit: dict[str, Any] = {"state_dict": {}}
        self._template["fit_loop"] = fit
        self._paths: list[tuple[str, ...]] = []
        self._fields: list[dict[str, Any]] = []
        for name, part in vars(trainer.fit_loop).items():
            if is_a(part, "_Loop"):
                part.state_dict(fit, f"{name}.")
            elif is_a(part, "_BaseProgress"):
                fit[name] = part.state_dict()
        for key in fit:
            if not key.endswith("state_dict"):
                progress = trainer.fit_loop
                for name in key.split("."):
                    progress = getattr(progress, name)
                for path, fields in _dataclasses_in(progress, (key,)):
                    self._paths.append(path)
                    self._fields.append(fields)

    def note(self) -> object:
        return self._epoch_loop._batches_that_stepped, [fields.copy() for fields in self._fields]

    def to_state(self, note: Any) -> dict[str, Any]:
        loops = copy.deepcopy(self._template)
        logger_step, noted = note
        loops["fit_loop"]["epoch_loop.state_dict"]["_batches_that_stepped"] = logger_step
        for path, fields in zip(self._paths, noted, strict=True):
            state = loops["fit_loop"]
            for key in path:
                state = state[key]
            state.update({name: value for name, value in fields.items() if isinstance(value, int)})
        return loops


def _dataclasses_in(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    yield path, vars(value)
    for name, member in vars(value).items():
        if dataclasses.is_dataclass(member):
            yield from _dataclasses_in(member, (*path, name))


def lightning_version() -> str:
    return str(
        lightning_packages.in_use(lightning_packages.TRAINERS, "trainer.connectors.checkpoint_connector").pl.__version__
    )


def hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Return the checkpoint's entries for the hyperparameters of the module and the data module."""
    entries: dict[str, Any] = {}
    for owner in (trainer.lightning_module, trainer.datamodule):  # type: ignore[attr-defined]
        if owner is None or not owner.hparams:
            continue
        if hasattr(owner, "_hparams_name"):
            entries[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
        is_omegaconf = type(owner.hparams).__module__.startswith("omegaconf")
        entries[owner.CHECKPOINT_HYPER_PARAMS_KEY] = owner.hparams if is_omegaconf else dict(owner.hparams)
        if is_omegaconf:
            entries[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = type(owner.hparams)
    return entries
