"""A metric for users who time a section of their own."""

from __future__ import annotations

import math
import numbers
from datetime import timedelta
from typing import Any

import torch
from torchmetrics import Metric

from lightning_collguard.diagnosis.stragglers import skew


class RankSkew(Metric):
    """Which rank is slowest in a section that you time, and by how much.

    Call ``update(seconds)`` on any rank, as often as you like. Every rank must call ``compute()``, which gives
    ``{"slowest_rank": ..., "ratio": ...}``: that rank's mean time over the median rank's. Ranks with no update are
    left out. Pass the result to ``log_dict``.
    """

    is_differentiable, higher_is_better, full_state_update = False, False, True
    tally: torch.Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("tally", torch.zeros(2), dist_reduce_fx=None)  # a running mean, and its count

    def update(self, seconds: float | timedelta | torch.Tensor) -> None:
        """A tensor is taken as it is, since checking its value would wait for the device."""
        value = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.detach().to(self.tally).reshape(())
        elif not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"seconds must be one number or a timedelta, got {seconds!r}.")
        elif not 0 <= float(value) < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {seconds!r}.")
        self.tally[1] += 1
        self.tally[0] += (value - self.tally[0]) / self.tally[1]

    def compute(self) -> dict[str, torch.Tensor]:
        means, counts = self.tally.reshape(-1, 2).cpu().numpy().T
        ranks = counts.nonzero()[0]
        ratios = skew(means[ranks]) if len(ranks) else None
        slowest, ratio = (0, math.nan) if ratios is None else (int(ranks[ratios.argmax()]), float(ratios.max()))
        return {
            "slowest_rank": torch.tensor(float(slowest), device=self.device),
            "ratio": torch.tensor(ratio, device=self.device),
        }
