"""Names the checkpoints in ``dirpath``, makes each appear whole or not at all, and finds and prunes them.

Each has a manifest in ``.collguard/``, which marks it as ``Recovery``'s own and gives its files' sizes and checksums.
"""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import Enum

from lightning_collguard._internals.utils import locations
from lightning_collguard.recovery.checkpoints.storage import Storage, sync
from lightning_collguard.report import files

FORMAT = 1
HIDDEN = ".collguard"
_NAME = re.compile(r"step-(\d{8,})-(periodic|stop|rescue|final|manual)(?:-v(\d+))?\.ckpt")
_WORK = "work-"
_SHARDED_FILES = {".metadata", "meta.pt"}


class SaveKind(str, Enum):
    """Why a checkpoint was written. The value is part of its name."""

    PERIODIC = "periodic"
    STOP = "stop"
    RESCUE = "rescue"
    FINAL = "final"
    MANUAL = "manual"


@dataclass(frozen=True)
class Facts:
    """Holds what is known of a state, apart from its contents. Its manifest holds these."""

    stopped_early: bool = False
    """Training was ended by ``should_stop``, which a checkpoint does not remember."""
    gradient_orders: list[list[int]] = field(default_factory=list)
    """The order in which the parameters of each DDP model get their gradients."""
    nonfinite: int = 0
    """How many of its tensors have values that are not finite."""
    epoch_is_over: bool = False
    """The checkpoint is from the end of a Fabric epoch's batches, and the rest of that epoch changed nothing."""
    lacks_draws: bool = False
    """The rest of that epoch drew random numbers, which a resume does not draw."""
    is_epoch_end: bool = False
    """The checkpoint is from the end of a Fabric epoch's batches, which may be the end of training."""

    @property
    def repeats_epoch_end(self) -> bool:
        """Whether a resume runs the rest of an epoch whose batches are all done."""
        return self.is_epoch_end and not self.epoch_is_over


@dataclass(frozen=True)
class Checkpoint:
    """Describes one checkpoint in the folder, whole or not."""

    name: str
    step: int
    kind: SaveKind
    number: int = 0
    """Counts the folder's checkpoints, which orders those of one step."""
    identity: str = ""
    """Equal on two disks only if their checkpoints hold the same state."""
    facts: Facts = Facts()
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of each file, by its path from the checkpoint: empty for a single file, and ``../name`` for one beside
    it.
    """
    checksums: Mapping[str, int] = field(default_factory=dict)
    is_own: bool = False
    """The checkpoint has a manifest. Only then is it ever pruned."""
    exists: bool = False
    """The checkpoint has been written to its end."""
    damage: str | None = None
    """What shows without reading it."""

    @property
    def is_whole(self) -> bool:
        return self.exists and self.damage is None

    @property
    def is_folder(self) -> bool:
        return any(name and not name.startswith("../") for name in self.sizes)

    @property
    def order(self) -> tuple[int, int]:
        return (self.step, self.number)


class CheckpointFolder(Storage):
    """Keeps checkpoints in a folder or at a URL. Every method may block, and raises whatever the filesystem does."""

    def work_path(self, attempt: str, *parts: str) -> str:
        """Return a path for a passing file of ``attempt``. The next start deletes these."""
        return self.path(HIDDEN, _WORK + attempt, *parts)

    def clear_work(self, *, but: str) -> None:
        """Delete what earlier attempts left unfinished."""
        for attempt in set(self.attempts_with_work()) - {but}:
            self.remove(self.work_path(attempt))

    def attempts_with_work(self) -> list[str]:
        return [name.removeprefix(_WORK) for name in self.names_in(self.path(HIDDEN)) if name.startswith(_WORK)]

    def move_to(self, dirpath: str, checkpoints: Collection[Checkpoint]) -> None:
        """Move checkpoints, with their manifests, to another folder on the same filesystem."""
        for name in (checkpoint.name for checkpoint in checkpoints):
            for entry in (*_entries_of(name, self.names_in(self.dirpath)), f"{HIDDEN}/{name}.json"):
                self.move(self.path(entry), locations.join(dirpath, entry))

    def checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints, the newest first. Raises ``NewerFormatError`` if a later release has written here."""
        present = self.names_in(self.dirpath)
        claimed = {name.removesuffix(".json") for name in self.names_in(self.path(HIDDEN))}
        matches = filter(None, map(_NAME.fullmatch, present | claimed))
        found = [self._inspect(match, present, match[0] in claimed) for match in matches]
        return sorted(found, key=lambda checkpoint: checkpoint.order, reverse=True)

    def claim(self, step: int, kind: SaveKind, identity: str, facts: Facts) -> Checkpoint:
        """Choose a free name for a new checkpoint, and mark it as one that is being written."""
        existing = self.checkpoints()
        taken = {checkpoint.name for checkpoint in existing}
        stem = f"step-{step:08d}-{kind.value}"
        names = [f"{stem}.ckpt", *(f"{stem}-v{version}.ckpt" for version in range(1, len(taken) + 1))]
        number = 1 + max((checkpoint.number for checkpoint in existing), default=0)
        checkpoint = Checkpoint(next(name for name in names if name not in taken), step, kind, number, identity, facts)
        self._write_manifest(checkpoint, None, {})
        return checkpoint

    def partial_path(self, attempt: str, name: str) -> str:
        """Return where to write a checkpoint. An object store cannot rename, so there it is the final place."""
        return self.path(name) if self.is_remote else self.work_path(attempt, "partial", name)

    def commit(
        self, attempt: str, checkpoint: Checkpoint, checksums: Mapping[str, int], made_progress: Callable[[], None]
    ) -> None:
        """Make a checkpoint that has been written to its :meth:`partial_path` count.

        A file that has no entry in ``checksums`` is read for one.
        """
        partial = self.partial_path(attempt, checkpoint.name)
        parent = posixpath.dirname(partial)
        entries = _entries_of(checkpoint.name, self.names_in(parent))
        if not (sizes := self._sizes(parent, checkpoint.name, entries)):
            raise FileNotFoundError(f"nothing was written to {partial}")
        paths = {name: file_in(partial, name) for name in sizes}
        sums = {name: checksums.get(name) or self.checksum(path, made_progress) for name, path in paths.items()}
        for path in () if self.is_remote else paths.values():
            sync(path)
            with suppress(OSError):  # so that it may be unpickled, whatever the umask
                os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & ~0o022)
        self._write_manifest(checkpoint, sizes, sums)
        if not self.is_remote:
            for entry in sorted(entries, key=lambda entry: entry == checkpoint.name):
                os.replace(os.path.join(parent, entry), self.path(entry))
            sync(self.dirpath)

    def discard(self, attempt: str, checkpoint: Checkpoint) -> None:
        """Delete a checkpoint, finished or not, as far as that is possible. Its manifest goes last."""
        with suppress(Exception):
            if checkpoint.exists:  # so that what is left of it counts for nothing
                self._write_manifest(checkpoint, None, {})
        with suppress(Exception):
            for parent in {posixpath.dirname(self.partial_path(attempt, checkpoint.name)), self.dirpath}:
                for entry in _entries_of(checkpoint.name, self.names_in(parent)):
                    if entry == checkpoint.name or parent != self.dirpath or f"../{entry}" in checkpoint.sizes:
                        self.remove(locations.join(parent, entry))
            self.remove(self._manifest_path(checkpoint.name))

    def prune(self, attempt: str, keep: int, passed_over: Collection[str] = ()) -> None:
        """Delete the checkpoints that :func:`outdated` names. Those in ``passed_over`` count as damaged."""
        for checkpoint in outdated(self.checkpoints(), keep, passed_over):
            self.discard(attempt, checkpoint)

    def _manifest_path(self, name: str) -> str:
        return self.path(HIDDEN, f"{name}.json")

    def _write_manifest(self, checkpoint: Checkpoint, sizes: dict[str, int] | None, checksums: dict[str, int]) -> None:
        facts = asdict(checkpoint.facts)
        manifest = {"format": FORMAT, "number": checkpoint.number, "identity": checkpoint.identity, **facts}
        self.write_json(self._manifest_path(checkpoint.name), {**manifest, "files": sizes, "checksums": checksums})

    def _inspect(self, name: re.Match[str], present: set[str], is_claimed: bool) -> Checkpoint:
        manifest: files.Json = {}
        try:
            manifest = files.read_json(self._manifest_path(name[0])) if is_claimed else {}
        except files.NewerFormatError:
            raise
        except (FileNotFoundError, ValueError):
            pass  # a crash of the host can leave it empty; the checkpoint is then judged by itself
        expected = manifest.get("files")
        sizes = self._sizes(self.dirpath, name[0], _entries_of(name[0], present) if expected else present & {name[0]})
        exists = bool(sizes) and (not manifest or expected is not None)
        return Checkpoint(
            name=name[0],
            step=int(name[1]),
            kind=SaveKind(name[2]),
            number=manifest.get("number", int(name[3] or 0)),
            identity=manifest.get("identity", ""),
            facts=Facts(**{fact: manifest[fact] for fact in asdict(Facts()) if fact in manifest}),
            sizes=expected or sizes,
            checksums=manifest.get("checksums", {}),
            is_own=is_claimed,
            exists=exists,
            damage=_compare_sizes(sizes, expected) if exists else None,
        )

    def _sizes(self, parent: str, name: str, entries: Collection[str]) -> dict[str, int]:
        """Return the size of each file in these entries of ``parent``, by its path from the checkpoint ``name``."""
        return {
            posixpath.join("" if entry == name else f"../{entry}", inner).rstrip("/"): size
            for entry in entries
            for inner, size in self.sizes_under(locations.join(parent, entry)).items()
        }


def file_in(checkpoint_path: str, name: str) -> str:
    """Return the path of one of a checkpoint's files."""
    if name.startswith("../"):
        return locations.join(posixpath.dirname(checkpoint_path), name.removeprefix("../"))
    return locations.join(checkpoint_path, name) if name else checkpoint_path


def _entries_of(name: str, names: Collection[str]) -> set[str]:
    """Return the checkpoint among ``names``, and what a ``CheckpointIO`` has written beside it under other suffixes."""
    return {each for each in names if each.startswith(name.removesuffix("ckpt"))}


def _compare_sizes(sizes: dict[str, int], expected: dict[str, int] | None) -> str | None:
    for name, size in (expected or {}).items():
        if name not in sizes:
            return f"its file {name} is missing"
        if sizes[name] != size:
            return f"{f'its file {name}' if name else 'it'} has {sizes[name]:,} bytes, and had {size:,}"
    return (
        None if expected or "" in sizes or sizes.keys() >= _SHARDED_FILES else "it lacks a sharded checkpoint's index"
    )


def outdated(checkpoints: list[Checkpoint], keep: int, passed_over: Collection[str] = ()) -> list[Checkpoint]:
    """Return what may be deleted of ``checkpoints``, which are ordered from the newest.

    That is what ``Recovery`` wrote before the ``keep`` newest whole ones, or never finished. Of one step only the
    newest counts. One with more non-finite tensors takes the place of none with fewer, and a rescue of no other kind.
    """
    whole = [checkpoint for checkpoint in checkpoints if checkpoint.is_whole and checkpoint.name not in passed_over]
    if not whole:
        return []
    rescued = whole[0].kind is SaveKind.RESCUE
    newest_of_step = {checkpoint.step: checkpoint for checkpoint in reversed(whole)}
    distinct = [checkpoint for checkpoint in whole if newest_of_step[checkpoint.step] is checkpoint]
    fewest = min(checkpoint.facts.nonfinite for checkpoint in distinct)
    kept = distinct[:keep] + [checkpoint for checkpoint in distinct if checkpoint.facts.nonfinite == fewest][:keep]
    return [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.is_own and checkpoint not in kept
        if not checkpoint.exists or checkpoint.order < distinct[:keep][-1].order or checkpoint in whole
        if not (rescued and checkpoint.exists and checkpoint.kind is not SaveKind.RESCUE)
    ]
