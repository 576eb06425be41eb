"""Carries the order of DDP's gradients from one attempt to the next, which makes a resume exact to the last bit."""

from __future__ import annotations

from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.recovery.job import Job, Ranks
from lightning_collguard.recovery.snapshots import ddp_buckets

_WARNING = "cannot read DDP's buckets, so a resumed run's weights may differ in their last bits"


class GradientOrder:
    """Knows the order for each DDP model of a job. Two ranks need none: their sum is the same either way round."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self._orders: list[list[int]] = []
        self._job = job
        self._ranks = ranks
        self._first_step: int | None = None
        """The step at which this attempt began, until the order has been read."""

    def begin(self, saved: list[list[int]]) -> None:
        """Replay the orders of the checkpoint that has been loaded. Every rank must call this."""
        if self._ranks.size < 3:
            return
        self._orders, self._first_step = saved, self._job.step
        if not saved:
            return
        models, can_replay = ddp_buckets.find(self._job.modules()), [False] * len(saved)
        if len(models) == len(saved):
            with warn_on_error(_WARNING):
                can_replay = list(map(ddp_buckets.can_replay, models, saved))
        for index, answers in enumerate(zip(*self._ranks.gather(can_replay), strict=True)):
            if all(answers):
                ddp_buckets.replay(models[index], saved[index])

    def read(self) -> list[list[int]]:
        """Return the orders for a manifest. They are read from DDP once, after the first step."""
        if self._first_step is not None and self._job.step != self._first_step:
            self._first_step = None
            with warn_on_error(_WARNING):
                self._orders = list(map(ddp_buckets.gradient_order, ddp_buckets.find(self._job.modules())))
        return self._orders
