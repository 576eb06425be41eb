"""Tells ``Recovery`` how a strategy saves and loads, and finds its gradient scaler."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from lightning_collguard._internals.utils.classes import is_a

_SHARDING = ("FSDPStrategy", "ModelParallelStrategy")
_OWN_WRITERS = ("DeepSpeedStrategy", "XLAStrategy", "XLAFSDPStrategy", "SingleDeviceXLAStrategy")


def saves_shards(strategy: Any) -> bool:
    """Whether a checkpoint is a folder, to which every rank writes."""
    if is_a(strategy, "ModelParallelStrategy"):
        return bool(strategy._save_distributed_checkpoint)
    return is_a(strategy, "DeepSpeedStrategy") or getattr(strategy, "_state_dict_type", None) == "sharded"


def needs_local_paths(strategy: object) -> bool:
    """Whether the strategy makes a ``pathlib.Path`` of a checkpoint's path, and so cannot take a URL."""
    return is_a(strategy, *_SHARDING, "DeepSpeedStrategy")


def shards_model(strategy: object) -> bool:
    """Whether the strategy is FSDP's, or that of FSDP2 and tensor parallelism."""
    return is_a(strategy, *_SHARDING)


def writes_by_itself(strategy: object) -> bool:
    """Whether the strategy leaves its saves to another library, so that they cannot be held in memory."""
    return is_a(strategy, *_OWN_WRITERS)


def custom_plugin(strategy: Any) -> Any:
    """Return the user's ``CheckpointIO``, less any ``AsyncCheckpointIO``; ``None`` if it only calls ``torch.save``."""
    plugin = strategy._checkpoint_io  # the public property makes a plugin where there is none, and FSDP's raises
    while is_a(plugin, "AsyncCheckpointIO"):
        plugin = plugin.checkpoint_io
    save = getattr(plugin, "save_checkpoint", None)
    return None if save is None or getattr(save, "__qualname__", "").startswith("TorchCheckpointIO.") else plugin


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
        self._seen = list(map(_stepped_by, self._scalers))

    def take_update(self) -> bool:
        """Return whether a scaler has made or skipped an optimizer's step, and been updated, since the last call."""
        seen, self._seen = self._seen, list(map(_stepped_by, self._scalers))
        return any(before and before is not now for before, now in zip(seen, self._seen, strict=True))


def _stepped_by(scaler: object) -> dict[int, object]:
    """Return the scaler's record of this step, by each optimizer's ``id``. Its ``update()`` begins a new one."""
    return getattr(scaler, "_per_optimizer_states", {})  # a scaler that is switched off has none


def load_options(load: Callable[..., object], weights_only: bool) -> dict[str, bool]:
    """Return ``weights_only`` as a keyword, if this Lightning's ``load`` takes it."""
    return {"weights_only": weights_only} if "weights_only" in inspect.signature(load).parameters else {}


def describe_error(error: BaseException) -> str:
    """Return the words of the error behind a failed save or load. torch wraps the filesystem's in errors of its own."""
    if is_a(error, "CheckpointException"):
        return describe_error(next(iter(vars(error)["_failures"].values()))[0])
    earlier = error.__cause__ or error.__context__
    if earlier is not None and type(error) is RuntimeError:
        return describe_error(earlier)
    text = str(error).partition("\n")[0][:300]
    if "inline_container" in text and "unexpected pos" in text:
        return f"torch could not write the file, as happens when the disk is full: {text}"
    return text if isinstance(error, OSError) and text else f"{type(error).__name__}: {text}"
