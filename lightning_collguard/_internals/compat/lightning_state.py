"""Reads what a Trainer or a strategy was set up with, and what it is reducing. This calls no collective.

Only names, counts and settings come out of here, and never a logged value.
"""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType
from typing import Any

from lightning_collguard._internals.compat.frames import variables
from lightning_collguard._internals.utils.classes import is_a

_TRAINER_ARGUMENTS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "accumulate_grad_batches",
    "limit_train_batches",
    "limit_val_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "num_sanity_val_steps",
    "reload_dataloaders_every_n_epochs",
)
_DDP_ARGUMENTS = ("find_unused_parameters", "static_graph", "broadcast_buffers", "bucket_cap_mb")
_CALLBACK_ARGUMENTS = {
    "ModelCheckpoint": ("monitor", "save_top_k", "save_last", "_every_n_train_steps", "_every_n_epochs"),
    "EarlyStopping": ("monitor",),
    "Timer": (),
    "SpikeDetection": (),
    "LearningRateFinder": (),
    "BatchSizeFinder": (),
    "SaveConfigCallback": (),
}
"""Lightning's callbacks that call collectives, with the arguments that decide when. The others may well differ."""
_MAX_CHARS = 120
_MAX_KEYS = 500


def trainer_of(strategy: object) -> Any:
    """Return the Trainer that ``strategy`` belongs to; ``None`` for Fabric's."""
    return getattr(getattr(strategy, "lightning_module", None), "_trainer", None)


def setup(strategy: object) -> dict[str, str]:
    """Return the settings that decide which collectives a rank calls, by the names that users know."""
    found: dict[str, object] = {}
    ddp = getattr(strategy, "_ddp_kwargs", {})
    found.update({name: ddp[name] for name in _DDP_ARGUMENTS if name in ddp})
    if (trainer := trainer_of(strategy)) is not None:
        found.update({name: getattr(trainer, name, None) for name in _TRAINER_ARGUMENTS})
        for name, arguments in _CALLBACK_ARGUMENTS.items():
            own = [each for each in trainer.callbacks if is_a(each, name)]
            if own:
                found[f"the {name} callback"] = " and ".join(_describe(each, arguments) for each in own)
    return {name: str(value)[:_MAX_CHARS] for name, value in found.items()}


def loader_lengths(trainer: Any) -> dict[str, str]:
    """Return how many batches each of the Trainer's loops has, for the loaders that are set up and have a length."""
    loops = {
        "training": [trainer.fit_loop.max_batches],
        "validation": trainer.fit_loop.epoch_loop.val_loop._max_batches or trainer.validate_loop._max_batches,
        "test": trainer.test_loop._max_batches,
    }
    return {
        f"the number of {name} batches": str(sum(lengths))
        for name, lengths in loops.items()
        if lengths and sum(lengths) != float("inf")
    }


def synced_keys(trainer: Any) -> tuple[str, ...]:
    """Describe each key that ``self.log`` has been given so far and that is reduced across ranks."""
    loops = (
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
    )
    keys = []
    for logged in [each for loop in loops for each in list(loop._results.values())]:
        name, hook, sync = repr(logged.meta.name[:_MAX_CHARS]), logged.meta.fx, logged.meta.sync
        if not logged.is_tensor and logged.meta.on_epoch:
            keys.append(f"the metric {name} in {hook}")
        elif logged.is_tensor and sync.should and not sync.rank_zero_only:
            keys.append(f"{name} with sync_dist=True in {hook}")
    return tuple(keys[:_MAX_KEYS])


def missing_monitors(trainer: Any) -> tuple[str, ...]:
    """Return the keys that the Trainer's callbacks monitor, and that this rank has not logged."""
    logged = trainer._logger_connector._callback_metrics  # the public property would reduce them first
    monitors = [getattr(callback, "monitor", None) for callback in trainer.callbacks]
    return tuple(key[:_MAX_CHARS] for key in monitors if isinstance(key, str) and key not in logged)


def logged_key(stack: Iterable[FrameType]) -> str:
    """Return the key of ``self.log`` that a thread with this stack is reducing, or ``""``."""
    for frame in stack:
        in_results = frame.f_code.co_filename.replace("\\", "/").endswith("logger_connector/result.py")
        if in_results and (logged := variables(frame).get("result_metric")) is not None:
            return str(logged.meta.name)[:_MAX_CHARS]
    return ""


def list_states(stack: Iterable[FrameType]) -> dict[str, int]:
    """Return the length of each list that a metric on this stack is gathering, by ``Class.state``."""
    for frame in stack:
        if frame.f_code.co_name == "_sync_dist" and "torchmetrics" in frame.f_code.co_filename:
            scope = variables(frame)
            # A list with dist_reduce_fx="cat" has been joined into one tensor by now, so its length does no harm.
            return {
                f"{type(scope['self']).__name__}.{name}": len(state)
                for name, state in scope.get("input_dict", {}).items()
                if isinstance(state, list)
                and getattr(scope["self"]._reductions[name], "__name__", "") != "dim_zero_cat"
            }
    return {}


def _describe(callback: object, arguments: tuple[str, ...]) -> str:
    given = ", ".join(f"{name.lstrip('_')}={getattr(callback, name, None)!r}" for name in arguments)
    return f"set ({given})" if given else "set"
