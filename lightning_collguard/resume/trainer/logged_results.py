"""Reads and restores what ``self.log`` has collected in a Trainer, none of which is in Lightning's checkpoints."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import torch

from lightning_collguard._internals.compat.patches import mix_into
from lightning_collguard.resume.plain_values import on_device

_SETTINGS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("enable_graph", "add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
_VALUES = ("value", "cumulated_batch_size", "_forward_cache", "_computed", "_update_count")
_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def latest_values(trainer: Any) -> dict[str, Any]:
    """Return the three dicts of latest values. Reading ``trainer.callback_metrics`` would reduce across the ranks."""
    return {name: _plain(getattr(trainer._logger_connector, name)) for name in _LATEST}


def running_sums(trainer: Any) -> dict[str, Any]:
    """Return, by key, this rank's share of each value that the training loop has logged in this epoch."""
    return {
        key: {
            "settings": {name: getattr(metric.meta, name) for name in _SETTINGS},
            "reduce": metric.meta.reduce_fx.__name__,
            "sync": {"_should": metric.meta.sync.should, "rank_zero_only": metric.meta.sync.rank_zero_only},
            "is_tensor": metric.is_tensor,
            "values": _plain({name: getattr(metric, name, None) for name in _VALUES}),
        }
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if not metric.has_reset
    }


def validation_steps(trainer: Any) -> dict[int, int]:
    """Return the step at which each validation loader's ``on_step`` values are logged next."""
    return dict(getattr(trainer.fit_loop.epoch_loop.val_loop, "_seen_batches_per_dataloader", {}))


def metrics_to_reset(trainer: Any) -> list[str]:
    """Return the module's metrics that a validation has logged. Lightning resets them after ``on_validation_end``."""
    logged = trainer.fit_loop.epoch_loop.val_loop._results.values()
    return [each.meta.metric_attribute for each in logged if not (each.is_tensor or each.has_reset)]


def restore(
    trainer: Any, latest: dict[str, Any], sums: dict[str, Any], steps: dict[int, int], *, follows_batch: bool
) -> None:
    """Put back the latest values, the sums and the validation steps. ``follows_batch``: the epoch has had a batch."""
    connector, loop, device = trainer._logger_connector, trainer.fit_loop.epoch_loop, trainer.strategy.root_device
    for name, values in latest.items():
        getattr(connector, name).update(on_device(values, device))
    getattr(loop.val_loop, "_seen_batches_per_dataloader", {}).update(steps)
    connector._first_loop_iter = False if follows_batch else None
    results: Any = sys.modules[type(loop._results).__module__]
    loop._results.clear()
    for key, saved in sums.items():
        meta = results._Metadata(**saved["settings"], reduce_fx=saved["reduce"])
        meta.sync = results._Sync(fn=trainer.strategy.reduce, **saved["sync"])
        metric = results._ResultMetric(meta, saved["is_tensor"])
        vars(metric).update(on_device(saved["values"], device))
        mix_into(meta, _RestoredSettings)
        meta.owner = metric
        with suppress(AttributeError):  # the module no longer has that metric
            if not metric.is_tensor:
                metric.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
            loop._results[key] = metric


def close_epoch(trainer: Any) -> None:
    """Reduce the restored sums of an epoch that is over, and reset them. The interrupted run has logged them."""
    trainer._logger_connector.on_epoch_end()
    trainer._logger_connector.reset_results()


class _RestoredSettings:
    """Gives way to the settings of the next ``self.log`` of its key. Lightning raises if they differ in any way."""

    owner: Any

    def __ne__(self, other: object) -> bool:
        self.owner.meta = other
        return False


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the numbers and tensors among ``values``."""
    local = {name: value.to_local() if hasattr(value, "to_local") else value for name, value in values.items()}
    return {
        name: value.detach().as_subclass(torch.Tensor).clone() if isinstance(value, torch.Tensor) else value
        for name, value in local.items()
        if isinstance(value, torch.Tensor) or type(value) in (int, float)
    }
