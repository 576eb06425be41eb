"""What a stop needs of SLURM: when the job's time ends, and putting it back in the queue."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from lightning_collguard.utils.classes import is_a
from lightning_collguard.utils.log import log

_SCONTROL_TIMEOUT = 20.0


def end_time() -> float | None:
    """Return when the job's time limit runs out, as ``time.time()`` counts. SLURM says so from release 23.02."""
    value = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(value) if value.isdigit() and int(value) > 0 else None


def requeue_signal(strategy: object) -> int | None:
    """Return the signal on which Lightning would requeue the job; ``None`` if it is not to be requeued."""
    # A Trainer keeps the environment in its connector, since a strategy with one device has none.
    trainer = getattr(getattr(strategy, "lightning_module", None), "_trainer", None)
    environment: Any = getattr(getattr(trainer, "_accelerator_connector", strategy), "cluster_environment", None)
    if is_a(environment, "SLURMEnvironment") and environment.auto_requeue:
        return int(environment.requeue_signal)
    return None


def requeue() -> None:
    """Ask SLURM to start this job again, and say whether it will."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    try:
        command = ["scontrol", "requeue", job]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=_SCONTROL_TIMEOUT)
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        log(f"warning: could not requeue SLURM job {job} ({cause}). Submit it again, and it will go on.")
    else:
        log(f"requeued SLURM job {job}")
