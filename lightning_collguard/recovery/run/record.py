"""Reads and writes ``run.json``, which says what run a ``dirpath`` holds. See docs/files.md."""

from __future__ import annotations

import hashlib
import os
import secrets
import sys
import time
from typing import Any

import msgspec

from lightning_collguard._internals.utils import locations
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, CheckpointFolder, Facts
from lightning_collguard.report import files
from lightning_collguard.report.paths import RUN_RECORD
from lightning_collguard.runner import notes

Launch = dict[str, tuple[str, int]]
"""The name of this job and the count of its restarts, by launcher."""


class RunRefusedError(RuntimeError):
    """``dirpath`` belongs to another run, or to a job that is still running. Nothing has been trained or changed."""


class OtherCheckpoint(msgspec.Struct, frozen=True):
    """A file that the run's ``ModelCheckpoint`` has written, or has begun to."""

    path: str
    step: int
    stamp: str = ""
    """This text changes if the file does. It is empty unless a resume from the file would be exact."""
    facts: Facts = Facts()


class Record(msgspec.Struct, kw_only=True):
    """Describes a run. Its paths are relative to ``dirpath`` where they can be, so a project can be moved or copied."""

    format: int = 1
    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    began: float = msgspec.field(default_factory=time.time)
    description: dict[str, str] = {}
    launch: Launch = {}
    process: str = ""
    """Names the process of the latest attempt's rank 0."""
    use: int = 0
    """How often that process had used this ``dirpath`` before."""
    arguments: str = ""
    """A digest of the latest attempt's command-line arguments."""
    rollback: str = ""
    """The ``ckpt_path`` that the run was last rolled back to."""
    logs_since: float = 0.0
    """What was logged before this time belongs to steps that have been given up."""
    loggers: list[dict[str, Any]] = []
    checkpoints: list[OtherCheckpoint] = []
    reports: list[str] = []
    """The guard's folders."""
    attempts: list[str] = []
    """The ids of the guard's records."""


def read(folder: CheckpointFolder) -> tuple[Record | None, list[Checkpoint]]:
    """Return the folder's record and its checkpoints, whole or not. If the user has deleted them all, it has no record.

    Raises:
        NewerFormatError: A later release has written here.
    """
    known = folder.checkpoints()
    if not any(checkpoint.exists for checkpoint in known) and any(checkpoint.checksums for checkpoint in known):
        return None, known
    try:
        return msgspec.convert(files.read_json(folder.path(RUN_RECORD)), Record), known
    except files.NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None, known


def write(dirpath: str, record: Record) -> None:
    files.write_json(locations.join(dirpath, RUN_RECORD), msgspec.to_builtins(record))


def this_launch() -> Launch:
    variables = os.environ
    # torchrun's is <its own temporary folder>/attempt_N/<local rank>/error.json
    torchrun = variables.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    launchers = {
        "torchrun": (torchrun, "TORCHELASTIC_RESTART_COUNT"),
        "collguard run": (os.path.dirname(variables.get(notes.FOLDER, "")), notes.RESTART_COUNT),
        "slurm": (variables.get("SLURM_JOB_ID", ""), "SLURM_RESTART_COUNT"),
    }
    return {name: (job, int(variables.get(count) or 0)) for name, (job, count) in launchers.items()}


def these_arguments() -> str:
    """Return a digest of the script's arguments. It is empty in a notebook or a Ray worker, whose arguments vary."""
    if hasattr(sys, "ps1") or "RAY_JOB_ID" in os.environ:
        return ""
    return hashlib.blake2s(os.fsencode(repr(sys.argv[1:])), digest_size=3).hexdigest()


def is_restart_of(earlier: Launch) -> bool:
    """Whether a launcher has started this job in place of the one that ``earlier`` describes."""
    pairs = ((own, earlier.get(name, ("", 0))) for name, own in this_launch().items())
    return any(job == earlier_job and count > earlier_count for (job, count), (earlier_job, earlier_count) in pairs)
