"""``RankSkew``, a metric that names the slowest rank in a section of code that the user times."""

from __future__ import annotations

import math
import numbers
from datetime import timedelta
from typing import Any

import torch
from torchmetrics import Metric

from lightning_collguard.stragglers.scoring import skew

_MEAN, _COUNT = 0, 1


class RankSkew(Metric):
    """Which rank is slowest in a section that you time, and by how much.

    Call ``update(seconds)`` on any rank, as often as you like. Every rank must call ``compute()``, which gives
    ``{"slowest_rank": ..., "ratio": ...}``: that rank's mean time over the median rank's. Ranks with no update are
    left out. Pass the result to ``log_dict``.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = True

    tally: torch.Tensor
    """This rank's running mean and its count. During ``compute``, one such row for each rank."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("tally", torch.zeros(2), dist_reduce_fx=None)

    def update(self, seconds: float | timedelta | torch.Tensor) -> None:
        """Add one measurement on this rank. A tensor's value is not checked, since that would wait for the device."""
        value = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.detach().to(self.tally).reshape(())
        elif not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"seconds must be one number or a timedelta, got {seconds!r}.")
        elif not 0 <= float(value) < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {seconds!r}.")
        self.tally[_COUNT] += 1
        self.tally[_MEAN] += (value - self.tally[_MEAN]) / self.tally[_COUNT]

    def compute(self) -> dict[str, torch.Tensor]:
        """Return the slowest rank and its ratio, which is NaN if no rank has an update. Every rank must call this."""
        means, counts = self.tally.reshape(-1, 2).cpu().numpy().T
        updated_ranks = counts.nonzero()[0]
        slowest, ratio = 0, math.nan
        if len(updated_ranks):
            ratios = skew(means[updated_ranks])
            slowest, ratio = int(updated_ranks[ratios.argmax()]), float(ratios.max())
        return {
            "slowest_rank": torch.tensor(float(slowest), device=self.device),
            "ratio": torch.tensor(ratio, device=self.device),
        }
