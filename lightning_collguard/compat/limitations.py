"""What the guard cannot do with this torch and these settings, in the user's words."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from lightning_collguard.compat import flight_recorder, process_groups


def of_world() -> Iterator[str]:
    """For the default group's backend."""
    backend = "nccl" if process_groups.world_uses_nccl() else "gloo"
    release = f"torch {torch.__version__}"
    if backend == "gloo" and not process_groups.gloo_takes_timeouts():
        yield f"{release} cannot change gloo's timeouts, so a slow rank will time out as it would unguarded."
    loss = "hangs inside NCCL go unseen, and its timeouts stay as they are"
    if backend == "gloo":
        loss = "ranks that diverge are ended only at the stall timeout"
    if not flight_recorder.exists(backend):
        yield f"{release} has no flight recorder for {backend}, so {loss}."
    elif not flight_recorder.is_on():
        yield f"torch's flight recorder is off, so {loss}. Set {flight_recorder.VARIABLE}=2000 before the job starts."
