"""Asks SLURM about this job, and puts it back in the queue."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from dataclasses import dataclass
from enum import Enum

from lightning_collguard._internals.utils.log import log

_SCONTROL_TIMEOUT = 20.0
_REQUEUES_WITHOUT_A_CHECKPOINT = 3


class SlurmAction(Enum):
    """What SLURM is doing with the job."""

    RUNNING = "running"
    PREEMPTED = "SLURM has pre-empted the job"
    """The job is in its ``GraceTime``."""
    TIMED_OUT = "SLURM's time limit has run out"
    ENDED = "SLURM has ended the job"
    """The job has been cancelled, or is already back in the queue."""


@dataclass(frozen=True)
class SlurmJob:
    """The job as ``scontrol`` describes it. The defaults stand where that does not answer."""

    fate: SlurmAction = SlurmAction.RUNNING
    end_time: float | None = None
    """When the time limit runs out, as ``time.time()`` counts."""
    is_batch: bool = True


def job_id() -> str:
    """Return what names just this job, or an empty string. In an array's last task, ``SLURM_JOB_ID`` names all."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    return os.environ.get("SLURM_JOB_ID", "")


def end_time_at_start() -> float | None:
    """Return the end of the time limit that the job began with. SLURM says so from release 23.02."""
    value = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(value) if value.isdigit() and int(value) > 0 else None


def submitit_signal() -> int | None:
    """Return the signal with which submitit announces the job's end; ``None`` if it has not started this job."""
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        return None
    return int(signal.Signals[f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"])


def describe_job() -> SlurmJob:
    """Ask the controller about this job. This may block for 20 s."""
    try:
        return parse(_scontrol("show", "job", job_id()))
    except (OSError, subprocess.SubprocessError):
        return SlurmJob()


def parse(text: str) -> SlurmJob:
    """Read the output of ``scontrol show job``, with times in seconds since 1970."""
    # The user's own words, such as the job's name, stand on the first line and after these fields.
    fields = dict(reversed(re.findall(r"(\w+)=(\S*)", text.partition("\n")[2])))
    end = fields.get("EndTime", "")
    if fields.get("JobState", "RUNNING") == "RUNNING":
        fate = SlurmAction.PREEMPTED if fields.get("PreemptTime", "").isdigit() else SlurmAction.RUNNING
    else:
        fate = SlurmAction.TIMED_OUT if fields.get("Reason") == "TimeLimit" else SlurmAction.ENDED
    if int(fields.get("Restarts", 0)) > _restart_count():
        fate = SlurmAction.ENDED
    return SlurmJob(fate, float(end) if end.isdigit() else None, fields.get("BatchFlag") != "0")


def why_not_requeue(job: SlurmJob, *, is_asked: bool, has_saved: bool) -> str | None:
    """Return ``None`` if a job that has stopped is to be requeued. Otherwise return why not, where that needs saying.

    Args:
        job: What SLURM says of it.
        is_asked: It has stopped for a time limit or for SIGUSR1. SIGTERM alone may come from ``scancel``.
        has_saved: It has written a checkpoint since SLURM last started it.
    """
    if not job.is_batch or job.fate is SlurmAction.ENDED or (job.fate is SlurmAction.RUNNING and not is_asked):
        return ""
    if job.fate is not SlurmAction.PREEMPTED and not has_saved and _restart_count() >= _REQUEUES_WITHOUT_A_CHECKPOINT:
        return "it has written no checkpoint since SLURM last started it, so it might be requeued for ever"
    return None


def requeue_if_due(job: SlurmJob, *, is_asked: bool, has_saved: bool) -> str:
    """Requeue the job unless :func:`why_not_requeue` objects. Return why it was not, where that needs saying."""
    if (objection := why_not_requeue(job, is_asked=is_asked, has_saved=has_saved)) is None:
        try:
            _scontrol("requeue", job_id())
        except (OSError, subprocess.SubprocessError) as error:
            objection = f"scontrol failed ({str(getattr(error, 'stderr', None) or error).strip()})"
        else:
            log(f"requeued SLURM job {job_id()}")
    if objection:
        objection = f"SLURM job {job_id()} was not requeued, because {objection}. Submit it again to resume."
        log(f"warning: {objection}")
    return objection or ""


def _restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _scontrol(*arguments: str) -> str:
    return subprocess.run(
        ["scontrol", *arguments],
        env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
        capture_output=True,
        check=True,
        errors="replace",
        timeout=_SCONTROL_TIMEOUT,
    ).stdout
