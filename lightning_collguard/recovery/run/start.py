"""Starts an attempt on all ranks: checks that ``dirpath`` takes files, and loads the newest whole checkpoint."""

from __future__ import annotations

import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lightning_collguard._internals.compat import backends, strategies
from lightning_collguard._internals.utils.log import log
from lightning_collguard._internals.utils.secrets import redact
from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.guarding.probes.activity import Task, TaskKind, track
from lightning_collguard.recovery.checkpoints import checking, failures
from lightning_collguard.recovery.checkpoints.folder import Checkpoint, CheckpointFolder, file_in
from lightning_collguard.recovery.job import Ranks
from lightning_collguard.recovery.run.claim import Claim
from lightning_collguard.recovery.run.record import RunRefusedError
from lightning_collguard.report import console

if TYPE_CHECKING:
    from lightning_collguard.guarding.monitor.session import AnyStrategy

T = TypeVar("T")
Load = Callable[[str, bool], None]

_COPY_BYTES = 64 * 2**20
_MAX_NAMED_HOSTS = 6


class Start:
    """Claims ``dirpath`` and loads its newest checkpoint. Every rank calls the same methods, and all raise together.

    Raises:
        OSError: The folder cannot be written or read.
        RunRefusedError: Another job is using it.
        RuntimeError: Sharded checkpoints would be spread over disks that the hosts do not share.
    """

    def __init__(
        self, ranks: Ranks, folder: CheckpointFolder, strategy: AnyStrategy, keep: int, undo: ExitStack
    ) -> None:
        self.checkpoint: Checkpoint | None = None
        """The one that has been loaded."""
        self.path = ""
        """The path of the checkpoint that has been loaded."""
        self.load_again: Callable[[], None] = lambda: None
        self.passed_over: set[str] = set()
        """The checkpoints on this rank's disk that have turned out to be damaged."""
        self.plugin = strategies.custom_plugin(strategy)
        self.ranks = ranks
        self.folder = folder
        self._strategy = strategy
        self._keep = keep
        self._has_found_damage = False
        with track(Task("finding the checkpoint", kind=TaskKind.WAIT)):
            hellos = ranks.gather((socket.gethostname(), secrets.token_hex(6)))
            self._hosts = [host for host, _ in hellos]
            self.attempt: str = hellos[0][1]
            """Names this attempt, in the store and in the folder."""
            claim = Claim(folder, self.attempt)
            undo.callback(claim.release)
            if holder := self.on_all("write to", claim.take, takes_part=ranks.rank == 0)[0]:
                raise RunRefusedError(
                    f"{redact(folder.dirpath)} is in use by another job ({holder}), so this one has not been started. "
                    "Give each job a dirpath of its own, say with its SLURM_ARRAY_TASK_ID in it, or end the other one."
                )
            self._disk_of = self._find_disks()
        self.peers = [rank for rank, disk in enumerate(self._disk_of) if disk == self._disk_of[ranks.rank]]
        """The ranks that see the same folder as this one, itself included."""
        last: failures.Failure = ranks.broadcast(ranks.rank == 0 and failures.last(folder), 0)
        self.passed_over.update(filter(None, [last.avoid]))
        self.stalled_at = last.step if last.verdict in ("stalled", "transport", "diverged") else None
        """The step at which a standstill ended the last attempt. It may only be a slow step."""
        if strategies.saves_shards(strategy):
            self._require_one_disk()

    def can_use(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.is_whole and checkpoint.name not in self.passed_over

    def load_newest(
        self, load: Load, weights_only: bool | None, other: tuple[CheckpointFolder, Checkpoint] | None = None
    ) -> Checkpoint | None:
        """Call ``load(path, weights_only)`` for the newest whole checkpoint. If that fails, go on to the next older.

        ``other`` is one that ``ModelCheckpoint`` has written, with its folder.

        Raises:
            PermissionError: The checkpoint could run code as it is loaded, and someone else may have written it.
        """
        first_error: BaseException | None = None
        while (checkpoint := self._find_newest()) is not None or other is not None:
            folder, error = self.folder, None
            if other is not None and (checkpoint is None or other[1].step > checkpoint.step):
                (folder, checkpoint), other = other, None
                with track(Task("checking the checkpoint", kind=TaskKind.WAIT)) as task:
                    damage = self._find_damage(folder, checkpoint, range(self.ranks.size), task)
                if cause := next(filter(None, damage), None):
                    self._pass_over(checkpoint, cause, folder=folder)
                    continue
            assert checkpoint is not None
            try:
                self.load_again = partial(
                    self._load, folder, checkpoint, load, self._must_restrict(folder, checkpoint, weights_only)
                )
                self.load_again()
            except BaseException as raised:  # torch's CheckpointException is no Exception
                # These say nothing against the file, and an older checkpoint would lose work.
                is_other = isinstance(raised, OSError | MemoryError | ImportError | KeyboardInterrupt | SystemExit)
                is_other |= folder.is_remote and bool(checkpoint.checksums)  # stores have errors of their own
                if is_other or backends.is_backend_error(raised) or "out of memory" in str(raised):
                    raise
                error = raised
            causes = self.ranks.gather(error and strategies.describe_error(error))
            if (cause := next(filter(None, causes), None)) is None:
                self.checkpoint, self.path = checkpoint, folder.path(checkpoint.name)
                return checkpoint
            first_error = first_error or error or RuntimeError(f"{checkpoint.name} cannot be loaded: {cause}")
            self._pass_over(checkpoint, cause, "cannot be loaded", folder)
        if first_error is not None:  # none loads, so the program is the likelier cause
            raise first_error
        if any(self.ranks.gather(self._has_found_damage)):
            raise OSError(
                f"Every checkpoint in {redact(self.folder.dirpath)} is damaged. Restore one from a copy, or pass "
                'resume="never" to set them aside and start afresh.'
            )
        return None

    @contextmanager
    def local_stand_in(self, name: str) -> Iterator[str | None]:
        """Give a path in each host's temporary folder, if the strategy cannot take ``dirpath``'s URL; else ``None``."""
        ranks = self.ranks
        if not (self.folder.is_remote and strategies.needs_local_paths(self._strategy)):
            yield None
            return
        # It is the same on all hosts, since strategies broadcast rank 0's.
        folder = ranks.broadcast(os.path.join(tempfile.gettempdir(), f"collguard-{self.attempt}"), 0)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        ranks.gather(None)
        yield os.path.join(folder, name)
        ranks.gather(None)
        shutil.rmtree(folder, ignore_errors=True)
        ranks.gather(None)

    def on_all(self, action: str, work: Callable[[], T], *, takes_part: bool = True) -> list[T]:
        """Return what ``work`` gives on each rank. If it fails on any, raise on all that ``action`` is impossible."""
        result, error = None, None
        try:
            result = work() if takes_part else None
        except Exception as raised:  # the clients of object stores have errors of their own
            error = str(raised)
        results, errors = zip(*self.ranks.gather((result, error)), strict=True)
        if failed := [rank for rank, each in enumerate(errors) if each is not None]:
            where = f" on {self._name_hosts(failed)}" if self.ranks.size > 1 else ""
            raise OSError(redact(f"Recovery cannot {action} dirpath {self.folder.dirpath}{where}: {errors[failed[0]]}"))
        return list(results)

    def _find_disks(self) -> list[int]:
        """Return, for each rank, the lowest rank that sees the same folder."""
        folder, rank, marks = self.folder, self.ranks.rank, self.folder.work_path(self.attempt, "seen-by")

        def identify() -> object:
            if folder.is_remote:
                return folder.dirpath
            os.makedirs(folder.dirpath, exist_ok=True)
            return (status := os.stat(folder.dirpath)).st_dev, status.st_ino

        def leave_mark() -> None:
            if rank == 0:  # first, since that may be what has filled the disk
                folder.clear_work(but=self.attempt)
            folder.write_bytes(f"{marks}/{rank}", b"\n")

        def read_marks() -> int:
            first = min([rank, *(int(name) for name in folder.names_in(marks) if name.isdigit())])
            if first == rank:
                folder.clear_work(but=self.attempt)
                if warning := failures.warning(folder):
                    log(f"warning: {warning}")
            return first

        # Of the ranks of a host that see one folder, only the first touches it.
        firsts: dict[object, int] = {}
        places = zip(self._hosts, self.on_all("write to", identify), strict=True)
        first_on_host = [firsts.setdefault(place, other) for other, place in enumerate(places)]
        self.on_all("write to", leave_mark, takes_part=first_on_host[rank] == rank)
        lowest = self.on_all("read", read_marks, takes_part=first_on_host[rank] == rank)
        return [lowest[first] for first in first_on_host]

    def _require_one_disk(self) -> None:
        if len(disks := sorted(set(self._disk_of))) > 1:
            raise RuntimeError(
                f"Recovery needs a dirpath that all hosts share for sharded checkpoints, but {self.folder.dirpath} is "
                f"a different folder on {self._name_hosts(disks)}. Use a shared filesystem or a URL, or full "
                "checkpoints."
            )

    def _find_newest(self) -> Checkpoint | None:
        """Return the newest checkpoint that matches its checksums. A host whose own disk lacks it gets a copy."""
        with track(Task("checking the checkpoint", kind=TaskKind.WAIT)) as task:
            while True:
                found = self.on_all("read", self._newest_on_disk, takes_part=self.ranks.rank == self.peers[0])
                own = found[self.peers[0]]
                damage = self._find_damage(self.folder, own, self.peers, task)
                if not any(damage):
                    break
                if own is not None and (cause := next(filter(None, (damage[rank] for rank in self.peers)), None)):
                    self._pass_over(own, cause)
        on_disks = {disk: each for disk in sorted(set(self._disk_of)) if (each := found[disk]) is not None}
        if not on_disks:
            return None
        newest = max(on_disks.values(), key=lambda checkpoint: checkpoint.order)
        if newest.is_folder:
            self._require_one_disk()
        having = [
            disk for disk, each in on_disks.items() if (each.name, each.identity) == (newest.name, newest.identity)
        ]
        if lacking := sorted(set(self._disk_of) - set(having)):
            self._copy(newest, having[0], lacking)
        return newest

    def _newest_on_disk(self) -> Checkpoint | None:
        for checkpoint in self.folder.checkpoints():
            if self.can_use(checkpoint):
                return checkpoint
            if checkpoint.damage and checkpoint.name not in self.passed_over:
                self._pass_over(checkpoint, checkpoint.damage)
        return None

    def _pass_over(
        self, checkpoint: Checkpoint, cause: str, state: str = "is damaged", folder: CheckpointFolder | None = None
    ) -> None:
        self.passed_over.add(checkpoint.name)
        self._has_found_damage |= checkpoint.is_own
        if self.ranks.rank == self.peers[0]:
            path = console.relative_to_cwd((folder or self.folder).path(checkpoint.name))
            log(f"warning: {path} {state}, and is passed over: {cause}.")

    def _must_restrict(self, folder: CheckpointFolder, checkpoint: Checkpoint, weights_only: bool | None) -> bool:
        doubt = "weights_only=True was given" if weights_only else checking.why_not_trusted(folder, checkpoint)
        if weights_only is False or doubt is None:
            return False
        is_plugins_job = weights_only and self.plugin is not None
        if not is_plugins_job and (unsafe := checking.find_unsafe(folder, checkpoint, has_plugin=bool(self.plugin))):
            raise PermissionError(
                f"Recovery will not load {redact(folder.path(checkpoint.name))}, because {unsafe}, and {doubt}. "
                "Unpickling can run any code. If you trust everyone who can write there, pass weights_only=False to "
                "trainer.fit() or recover()."
            )
        return True

    def _load(self, folder: CheckpointFolder, checkpoint: Checkpoint, load: Load, weights_only: bool) -> None:
        """Load ``checkpoint``, from a local copy if the strategy cannot take a URL."""
        path = folder.path(checkpoint.name)

        def download(local: str) -> None:
            for name in checkpoint.sizes:
                os.makedirs(os.path.dirname(target := file_in(local, name)), exist_ok=True)
                with folder.filesystem.open(file_in(path, name)) as source, open(target, "wb") as file:
                    shutil.copyfileobj(source, file, _COPY_BYTES)

        with self.local_stand_in(checkpoint.name) as local:
            if local is not None:
                with track(Task("downloading the checkpoint", kind=TaskKind.LOADING, path=path)):
                    is_first = self._strategy.local_rank == 0  # type: ignore[union-attr]
                    self.on_all(
                        f"copy {checkpoint.name} to {local} from", partial(download, local), takes_part=is_first
                    )
            load(local or path, weights_only)

    def _find_damage(
        self, folder: CheckpointFolder, checkpoint: Checkpoint | None, readers: Sequence[int], task: Task
    ) -> list[str | None]:
        """Return what each rank finds wrong with its share of the files. ``readers`` share this rank's checkpoint."""

        def read() -> str | None:
            assert checkpoint is not None
            names = sorted(checkpoint.sizes)[readers.index(self.ranks.rank) :: len(readers)]
            damage = (checking.find_damage(folder, checkpoint, name, partial(_advance, task)) for name in names)
            return next(filter(None, damage), None)

        return self.on_all("read", read, takes_part=checkpoint is not None)

    def _copy(self, checkpoint: Checkpoint, source: int, targets: list[int]) -> None:
        """Send a checkpoint from the disk of rank ``source`` to those of ``targets``, over the process group."""
        ranks, folder = self.ranks, self.folder
        action, is_target = f"copy {checkpoint.name} to", ranks.rank in targets
        if ranks.rank == source:
            log(f"copying {checkpoint.name} to {self._name_hosts(targets)}, which cannot see this host's dirpath")
        self.passed_over.discard(checkpoint.name)

        def append(name: str, data: bytes) -> None:
            folder.make_parent(path := file_in(folder.partial_path(self.attempt, checkpoint.name), name))
            with folder.filesystem.open(path, "ab") as file:
                file.write(data)

        def commit() -> None:
            folder.commit(self.attempt, checkpoint, {}, partial(_advance, task))
            folder.prune(self.attempt, self._keep, self.passed_over)

        with track(Task("copying the checkpoint", unit="bytes")) as task, ExitStack() as stack:
            for name in checkpoint.sizes:
                path = file_in(folder.path(checkpoint.name), name)
                own = stack.enter_context(folder.filesystem.open(path)) if ranks.rank == source else None
                while data := ranks.broadcast(own and own.read(_COPY_BYTES), source):
                    task.done += len(data)
                    self.on_all(action, partial(append, name, data), takes_part=is_target)
            self.on_all(action, commit, takes_part=is_target)

    def _name_hosts(self, ranks: Iterable[int]) -> str:
        by_host: dict[str, list[int]] = {}
        for rank in ranks:
            by_host.setdefault(self._hosts[rank], []).append(rank)
        named = [f"{host} ({name_ranks(own)})" for host, own in by_host.items()]
        hidden = len(named) - _MAX_NAMED_HOSTS
        return ", ".join(named[:_MAX_NAMED_HOSTS]) + (f" and {hidden} more hosts" if hidden > 0 else "")


def _advance(task: Task) -> None:
    task.done += 1
