"""Holds what the parts of ``Recovery`` share for the length of one attempt."""

from __future__ import annotations

from dataclasses import dataclass

from lightning_collguard.recovery.checkpoints.folder import CheckpointFolder
from lightning_collguard.recovery.job import Job, Ranks
from lightning_collguard.recovery.run.admission import Run
from lightning_collguard.recovery.run.start import Start
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.snapshots.host import Host
from lightning_collguard.recovery.snapshots.meetings import Meetings


@dataclass(frozen=True)
class Context:
    job: Job
    settings: Settings
    ranks: Ranks
    folder: CheckpointFolder
    start: Start
    run: Run
    host: Host
    meetings: Meetings
