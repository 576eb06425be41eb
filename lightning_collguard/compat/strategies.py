"""What ``Recovery`` needs to know of a strategy: how it saves and loads, and whether its state can be rescued."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from lightning_collguard.utils.classes import is_a

_SHARDING = ("FSDPStrategy", "ModelParallelStrategy")
_RESCUABLE = ("SingleDeviceStrategy", "DDPStrategy", "DataParallelStrategy", *_SHARDING)


def saves_shards(strategy: Any) -> bool:
    """Whether a checkpoint is a folder, to which every rank writes."""
    if is_a(strategy, "ModelParallelStrategy"):
        return bool(strategy._save_distributed_checkpoint)
    return is_a(strategy, "DeepSpeedStrategy") or getattr(strategy, "_state_dict_type", None) == "sharded"


def needs_local_paths(strategy: object) -> bool:
    """Whether the strategy makes a ``pathlib.Path`` of a checkpoint's path, and so cannot take a URL."""
    return is_a(strategy, *_SHARDING, "DeepSpeedStrategy")


def sharded_model_key(strategy: object) -> str:
    """Return the key of the weights in a Trainer's sharded checkpoint."""
    return "model" if is_a(strategy, "FSDPStrategy") else "state_dict"


def precision(strategy: Any) -> Any:
    """Return the precision plugin, of a Trainer's strategy or of Fabric's."""
    return strategy.precision_plugin if hasattr(strategy, "precision_plugin") else strategy.precision


def gradient_scaler(strategy: object) -> Any:
    """Return the ``GradScaler`` of mixed precision, or ``None``."""
    scaler = getattr(precision(strategy), "scaler", None)
    return scaler if is_a(scaler, "GradScaler") else None


class ScalerUpdates:
    """Notices the updates of gradient scalers. Where gradients have overflowed, nothing else shows that a step is over.

    Args:
        candidates: Any objects. Those that are a ``GradScaler`` are followed.
    """

    def __init__(self, candidates: Iterable[object]) -> None:
        self._scalers = [each for each in candidates if is_a(each, "GradScaler")]
        self.reset()

    def reset(self) -> None:
        """Forget the updates so far."""
        self._seen = list(map(_stepped_by, self._scalers))

    def has_updated(self, optimizers: Collection[object]) -> bool:
        """Whether a scaler's first ``update()`` since the last :meth:`reset` ended a step of one of ``optimizers``."""
        return any(
            seen is not _stepped_by(scaler) and not seen.keys().isdisjoint(map(id, optimizers))
            for seen, scaler in zip(self._seen, self._scalers, strict=True)
        )


def _stepped_by(scaler: object) -> dict[int, object]:
    """Return the scaler's record of this step, by each optimizer's ``id``. Its ``update()`` begins a new one."""
    return getattr(scaler, "_per_optimizer_states", {})  # a scaler that is switched off has none


def why_not_rescuable(strategy: Any, optimizers: Iterable[Optimizer]) -> str | None:
    """Name what keeps the state where a rescue cannot read it, or return ``None`` if nothing does."""
    if is_a(strategy, "DeepSpeedStrategy") or not is_a(strategy, *_RESCUABLE):
        return type(strategy).__name__
    if strategy.root_device.type not in ("cpu", "cuda"):
        return f"the device type {strategy.root_device.type}"
    if getattr(strategy, "_model_averager", None) is not None:
        return "local SGD"
    for optimizer in optimizers:
        if hasattr(optimizer, "consolidate_state_dict") or not hasattr(optimizer, "_optimizer_step_pre_hooks"):
            return type(optimizer).__name__
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters):
            return "an optimizer that runs inside the backward pass"
    return None


@contextmanager
def saving_synchronously(strategy: Any) -> Iterator[None]:
    """Keep ``AsyncCheckpointIO`` from returning before the checkpoint is written."""
    plugin = strategy._checkpoint_io
    if is_a(plugin, "AsyncCheckpointIO"):
        strategy._checkpoint_io = plugin.checkpoint_io
    try:
        yield
    finally:
        if is_a(plugin, "AsyncCheckpointIO"):
            strategy._checkpoint_io = plugin


def loading_everything(load: Callable[..., object]) -> dict[str, bool]:
    """Return the keywords with which ``load`` also unpickles the objects, such as hyperparameters, in a checkpoint."""
    return {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}


def is_write_error(error: BaseException) -> bool:
    """Whether a save has failed because of the disk or the object store, and not because of the program."""
    seen: BaseException | None = error
    while seen is not None:
        from_torch = isinstance(seen, RuntimeError) and "inline_container" in str(seen)
        if isinstance(seen, OSError) or from_torch or is_a(seen, "BotoCoreError", "ClientError"):
            return True
        if is_a(seen, "CheckpointException"):
            return any(is_write_error(cause) for cause, _ in vars(seen)["_failures"].values())
        seen = seen.__cause__ or seen.__context__
    return False


def describe_write_error(error: BaseException) -> str:
    """Return the operating system's words for a failed write, where they are to be found."""
    if is_a(error, "CheckpointException"):
        return describe_write_error(next(iter(vars(error)["_failures"].values()))[0])
    seen: BaseException | None = error
    while seen is not None and not isinstance(seen, OSError):
        seen = seen.__cause__ or seen.__context__
    text = str(seen or error).partition("\n")[0]
    return f"torch could not write the file, as happens when the disk is full: {text}" if seen is None else text
