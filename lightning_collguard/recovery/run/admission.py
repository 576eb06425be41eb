"""Decides whether a job goes on with the run in ``dirpath``, rolls it back, starts afresh, or is refused."""

from __future__ import annotations

import os
import posixpath
import secrets
import time
from collections import Counter
from contextlib import suppress

from lightning_collguard._internals.utils import locations
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.secrets import redact, redact_all
from lightning_collguard.guarding.monitor import monitor
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, CheckpointFolder, Facts, SaveKind
from lightning_collguard.recovery.job import Job
from lightning_collguard.recovery.run import description, loggers, record
from lightning_collguard.recovery.run.description import Description
from lightning_collguard.recovery.run.record import OtherCheckpoint, Record, RunRefusedError
from lightning_collguard.recovery.run.start import Start
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.report import console
from lightning_collguard.report.paths import RUN_RECORD
from lightning_collguard.runner import link

_CKPT_PATH = "ckpt_path"
_MOVING_NAMES = ("last", "latest", "hpc_ckpt", "on_exception")
"""Scripts pass such a file as ``ckpt_path`` whenever it exists, so that asks for no rollback."""
_TOKEN = secrets.token_hex(6)
_uses: Counter[tuple[str, str]] = Counter()


class Run:
    """Checks a job against the run's record, and updates that. Every rank calls each method, and rank 0 writes.

    The job is described in parts, as they become known. Nothing in ``dirpath`` changes until the last has been checked.
    """

    def __init__(self, job: Job, settings: Settings, start: Start) -> None:
        ranks, folder = start.ranks, start.folder
        self._job, self._settings, self._ranks, self._folder, self._start = job, settings, ranks, folder, start
        self._process = f"{_TOKEN}-{os.getpid()}"
        self._use = _uses[self._process, folder.dirpath]
        _uses[self._process, folder.dirpath] += 1
        self._description: Description = {}
        self._rollback = ""
        """The file that this job rolls the run back to, by its path from ``dirpath``."""
        self._aside = folder.path(f"set-aside-{time.strftime('%Y%m%d-%H%M%S')}-{start.attempt[:4]}")
        self.is_accepted = self._forgets_logs = False
        if settings.is_added and ranks.broadcast(
            ranks.rank == 0 and link.was_finished_by_another_program(settings.dirpath), 0
        ):
            raise RunRefusedError(
                f"An earlier program of this command has trained in {console.relative_to_cwd(folder.dirpath)}, so this "
                "one has not been started. Give each program a `collguard run --recover` with a folder of its own."
            )
        earlier, known = start.on_all("read", lambda: record.read(folder), takes_part=ranks.rank == 0)[0]
        self._checkpoints = [each for each in known if each.exists]
        self._taken_away = [each for each in known if each.checksums and not each.exists]
        """The checkpoints that were once whole, and of which the user has left only the manifests."""
        is_restart = earlier and earlier.use == self._use and record.is_restart_of(earlier.launch)
        self._is_restart = ranks.broadcast(is_restart, 0)
        if (settings.resume == "never" and not self._is_restart) or not (earlier or self._checkpoints):
            self._set_aside(after_step=-1, earlier=earlier)
            earlier, self._checkpoints, self._taken_away = None, [], []
        self._earlier: Record | None = earlier
        self.has_begun = bool(earlier or self._checkpoints)
        """The folder has seen an earlier attempt of this run, or of one that this job will be refused for."""
        self.record: Record = earlier or Record()

    def check(self, described: Description, *topics: str) -> None:
        """Compare a part of the job's description with the recorded names that begin with one of ``topics``.

        Raises:
            RunRefusedError: They differ.
        """
        self._description.update(redact_all(described))
        found = self._ranks.broadcast(self._ranks.rank == 0 and self._differences(topics), 0)
        if not found:
            return
        folder = console.relative_to_cwd(self._folder.dirpath)
        if not (self._checkpoints or self._usable_others()):
            self._forgets_logs = True
        elif self._settings.resume == "always" or (self._is_restart and self._settings.trusts_restarts):
            self._ranks.say(
                f"warning: this job differs from the run in {folder}, and resumes from it all the same:"
                f"{description.listed(found)}"
            )
        else:
            raise RunRefusedError(
                f"{folder} holds another run, so this job has not been started. It differs in:"
                f'{description.listed(found)}\nGive this job a dirpath of its own. Or pass resume="never" to set that '
                'run aside and start afresh, or resume="always" to resume from its checkpoint, whose optimizer '
                "settings then replace yours."
            )

    def follow_ckpt_path(self, given: object) -> Description:
        """Describe ``ckpt_path``. If it is new, and belongs to this run, prepare for a rollback."""
        recorded = self.record.description.get(_CKPT_PATH)
        path = redact(locations.relative(str(given), self._folder.dirpath)) if given else ""
        steps = {each.path: each.step for each in self.record.checkpoints}
        steps.update({each.name: each.step for each in self._checkpoints})
        is_moving = posixpath.basename(path).startswith(_MOVING_NAMES)
        is_own = path in steps or (is_moving and self._was_written_in_run(str(given)))
        if self._earlier and (is_own or (path and path == self.record.rollback) or (not path and not recorded)):
            if path in steps and path != self.record.rollback and not is_moving and not self._is_restart:
                self._rollback = path
                later = {each.name for each in self._checkpoints if each.step >= steps[path]}
                self._start.passed_over.update(later - {posixpath.basename(path)})
            return {_CKPT_PATH: recorded} if recorded else {}
        return {_CKPT_PATH: path} if path else {}

    @property
    def is_rollback(self) -> bool:
        return bool(self._rollback)

    def newest_other(self) -> tuple[CheckpointFolder, Checkpoint] | None:
        """Return the newest of ``ModelCheckpoint``'s files from which all ranks can resume exactly."""
        others = self._usable_others()
        if self._rollback:
            others = [each for each in self.record.checkpoints if each.path == self._rollback]
        for other in sorted(others, key=lambda each: each.step, reverse=True):
            path = locations.resolve(other.path, self._folder.dirpath)
            folder, stamp, sizes = CheckpointFolder(posixpath.dirname(path)), "", {}
            with warn_on_error(f"cannot read {path}"):
                sizes = folder.sizes_under(path)
                stamp = folder.stamp(path) if sizes and self._ranks.rank == 0 else ""
            seen = self._ranks.gather((sizes, stamp))
            if sizes and all(own == sizes for own, _ in seen) and (self._rollback or seen[0][1] == other.stamp):
                name = posixpath.basename(path)
                return folder, Checkpoint(
                    name, other.step, SaveKind.MANUAL, facts=other.facts, sizes=sizes, exists=True
                )
        return None

    def accept(self, logger_step: int, kept_files: list[str]) -> None:
        """Make this job the run's. Files from steps that it will train again are set aside, but for ``kept_files``."""
        self.is_accepted = True
        folder, own = self._folder, self.record
        step = self._start.checkpoint.step if self._start.checkpoint else self._job.step or -1
        if self._rollback:
            self._set_aside(after_step=step, earlier=own)
            own.rollback = self._rollback
        if self._ranks.rank != 0:
            return
        with warn_on_error(f"cannot keep the run's record in {folder.dirpath}"):
            if self._forgets_logs and step < 0:
                own.checkpoints = []  # they are another job's
            self._clear_later_others(step, kept_files)
            if self._rollback or self._forgets_logs:
                own.logs_since = time.time()
                loggers.rewind(self._job.loggers, logger_step, self._aside)
            elif taken_away := [each for each in self._taken_away if 0 <= step < each.step]:  # which rolls the run back
                for checkpoint in taken_away:
                    folder.discard(self._start.attempt, checkpoint)
                own.logs_since = time.time()
                loggers.log_again(self._job.loggers)
            if self._start.checkpoint and (doubt := self._why_it_may_be_another_run()):
                self._ranks.say(
                    f"note: this job resumes the run in {console.relative_to_cwd(folder.dirpath)}, though {doubt}. If "
                    "it is another experiment, give it a dirpath of its own. Recovery can compare only the settings "
                    'that are in save_hyperparameters(), or with Fabric in state["config"].'
                )
            own.description, own.launch = self._description, record.this_launch()
            own.process, own.use, own.arguments = self._process, self._use, record.these_arguments()
            own.loggers = loggers.follow(self._job.loggers, folder.dirpath, own.loggers if step >= 0 else [])
            if running := monitor.current():
                attempt, reports = running.describe_attempt()
                own.attempts = list(dict.fromkeys([*own.attempts, attempt]))
                relative = (locations.relative(each, folder.dirpath) for each in reports)
                own.reports = list(dict.fromkeys([*own.reports, *relative]))
            record.write(folder.dirpath, own)

    def note_other(self, path: str, step: int, exact: Facts | None = None) -> None:
        """Record a file of ``ModelCheckpoint``'s. ``exact`` has its facts, if it is whole and a restart may use it."""
        if self._ranks.rank != 0:
            return
        with warn_on_error("cannot record ModelCheckpoint's file, so a restart will not use it"):
            dirpath, path = self._folder.dirpath, locations.absolute(path)
            other = OtherCheckpoint(locations.relative(path, dirpath), step)
            if exact is not None:
                other = OtherCheckpoint(other.path, step, CheckpointFolder(path).stamp(path), exact)
            self.record.checkpoints = [*(each for each in self.record.checkpoints if each.path != other.path), other]
            record.write(dirpath, self.record)

    def forget_other(self, path: str) -> None:
        """Note that ``ModelCheckpoint`` has removed a file. The record is written with the next change."""
        stored = locations.relative(path, self._folder.dirpath)
        self.record.checkpoints = [each for each in self.record.checkpoints if each.path != stored]

    def _why_it_may_be_another_run(self) -> str:
        """Say what suggests that a job whose description matches is not meant to go on with this run."""
        earlier, arguments = self._earlier, record.these_arguments()
        if earlier is None or self._is_restart or self._rollback or self._settings.resume == "always":
            return ""
        if earlier.arguments and arguments and earlier.arguments != arguments:
            return "its command line has other arguments than the last attempt's"
        has_trained_it = earlier.process == self._process and self._has_finished()
        return "this process has already trained that to its end" if has_trained_it else ""

    def _has_finished(self) -> bool:
        return any(checkpoint.kind is SaveKind.FINAL for checkpoint in self._checkpoints[:1])

    def _was_written_in_run(self, path: str) -> bool:
        with suppress(OSError, NotImplementedError):
            return bool(CheckpointFolder(path).filesystem.modified(path).timestamp() >= self.record.began)
        return False

    def _usable_others(self) -> list[OtherCheckpoint]:
        return [each for each in self.record.checkpoints if each.stamp]

    def _differences(self, topics: tuple[str, ...]) -> list[str]:
        if self._earlier is None:
            return []
        recorded, now = (
            {name: text for name, text in each.items() if name.startswith((*topics, description.DEVICES))}
            for each in (self._earlier.description, self._description)
        )
        # Data that is drawn at random differs in each process, unless a seed has been set.
        is_repeatable = description.SEED in self._description or self._earlier.process == self._process
        ignored = [] if is_repeatable else [description.ORDER]
        ignored += [] if is_repeatable and self._has_finished() else [description.CONTENT]
        return description.differences(recorded, now, ignored=ignored)

    def _set_aside(self, after_step: int, earlier: Record | None) -> None:
        """Move checkpoints to a folder of their own, which can be given as a ``dirpath``."""
        folder, spared = self._folder, self._start.checkpoint and self._start.checkpoint.name

        def move() -> bool:
            later = [each for each in folder.checkpoints() if each.step >= after_step and each.name != spared]
            has_files = any(each.exists for each in later)
            if has_files and earlier is not None:
                record.write(self._aside, Record(description=earlier.description))
            folder.move_to(self._aside, [each for each in later if each.exists])
            for checkpoint in (each for each in later if not each.exists):
                folder.discard(self._start.attempt, checkpoint)
            if after_step < 0:
                folder.remove(folder.path(RUN_RECORD))
            return has_files

        if any(self._start.on_all("write to", move, takes_part=self._ranks.rank == self._start.peers[0])):
            which = "earlier run's" if after_step < 0 else "later"
            self._ranks.say(f"the {which} checkpoints have been moved to {console.relative_to_cwd(self._aside)}")

    def _clear_later_others(self, step: int, kept_files: list[str]) -> None:
        """Set aside ``ModelCheckpoint``'s files from later steps. It would otherwise name its new ones ``-v1``."""
        dirpath, remaining = self._folder.dirpath, []
        kept = {locations.relative(path, dirpath) for path in kept_files}
        for other in self.record.checkpoints:
            path = locations.resolve(other.path, dirpath)
            if other.path == self._rollback:
                remaining.append(OtherCheckpoint(other.path, step, CheckpointFolder(path).stamp(path), other.facts))
            elif other.step < step or (other.step == step and other.path in kept):
                remaining.append(other)
            elif other.path not in kept or self._rollback:
                beside = locations.join(posixpath.dirname(path), posixpath.basename(self._aside))
                aside = beside if self._folder.is_remote or locations.is_remote(path) else self._aside
                CheckpointFolder(path).move(path, locations.join(aside, posixpath.basename(path)))
        self.record.checkpoints = remaining
