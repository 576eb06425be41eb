"""What the ranks do together at the start: check that ``dirpath`` takes files, and agree on the checkpoint to load."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from lightning_collguard.probes.activity import Task, TaskKind, track
from lightning_collguard.recovery import failures
from lightning_collguard.recovery.folder import Checkpoint, CheckpointFolder
from lightning_collguard.recovery.job import Ranks
from lightning_collguard.report import console, files
from lightning_collguard.utils.log import log
from lightning_collguard.utils.text import name_ranks

_COPY_BYTES = 64 * 2**20
_MAX_NAMED_HOSTS = 6


@dataclass(frozen=True)
class Start:
    """What the ranks have found out. All but ``peers`` is the same on each."""

    run: str
    """Names this attempt, in the store and in the folder."""
    checkpoint: Checkpoint | None
    peers: tuple[int, ...]
    """The ranks that see the same folder as this one, itself included."""


class _Hello(NamedTuple):
    host: str
    folder: object
    """Equal for ranks of one host that see the same folder."""
    run: str
    error: str | None


class _Disk(NamedTuple):
    first_rank: int
    """The lowest rank that sees this folder."""
    newest: Checkpoint | None
    error: str | None = None


def begin(ranks: Ranks, folder: CheckpointFolder, *, saves_shards: bool) -> Start:
    """Check the folder, and find the newest whole checkpoint. Every rank must call this, and all raise together.

    A host whose own disk lacks that checkpoint gets a copy.

    Raises:
        OSError: The folder cannot be written or read.
        RuntimeError: Sharded checkpoints would be spread over disks that the hosts do not share.
    """
    with track(Task("finding the checkpoint", kind=TaskKind.WAIT)):
        hellos: list[_Hello] = ranks.gather(_say_hello(folder))
        hosts = [hello.host for hello in hellos]
        run = hellos[0].run
        _raise_any([hello.error for hello in hellos], hosts, folder, "write to")
        # Of the ranks of a host that see one folder, only the first touches it.
        firsts: dict[object, int] = {}
        speakers = [firsts.setdefault((hello.host, hello.folder), rank) for rank, hello in enumerate(hellos)]
        speaks = speakers[ranks.rank] == ranks.rank
        _raise_any(ranks.gather(_leave_mark(folder, run, ranks.rank) if speaks else None), hosts, folder, "write to")
        answers = ranks.gather(_read_disk(folder, run, ranks.rank) if speaks else None)
        _raise_any([answer and answer.error for answer in answers], hosts, folder, "read")

    disk_of = [answers[speaker].first_rank for speaker in speakers]
    disks: dict[int, Checkpoint | None] = {first: answers[first].newest for first in sorted(set(disk_of))}
    found = [checkpoint for checkpoint in disks.values() if checkpoint]
    newest = max(found, key=lambda checkpoint: checkpoint.order, default=None)
    if len(disks) > 1 and (saves_shards or (newest is not None and newest.is_folder)):
        raise RuntimeError(
            f"Recovery needs a dirpath that all hosts share for sharded checkpoints, but {folder.dirpath} is a "
            f"different folder on {_name_hosts(disks, hosts)}. Use a shared filesystem or a URL, or full checkpoints."
        )
    if newest is not None:
        lacking = [first for first, own in disks.items() if own is None or _label(own) != _label(newest)]
        if lacking:
            _copy(ranks, folder, run, newest, min(disks.keys() - lacking), lacking, hosts)
    peers = tuple(rank for rank, disk in enumerate(disk_of) if disk == disk_of[ranks.rank])
    return Start(run, newest, peers)


def _label(checkpoint: Checkpoint) -> tuple[str, str]:
    return (checkpoint.name, checkpoint.identity)


def _say_hello(folder: CheckpointFolder) -> _Hello:
    identity: object = folder.dirpath
    error = None
    try:
        if not folder.is_remote:
            os.makedirs(folder.dirpath, exist_ok=True)
            status = os.stat(folder.dirpath)
            identity = (status.st_dev, status.st_ino)
    except OSError as cause:
        error = str(cause)
    return _Hello(socket.gethostname(), identity, secrets.token_hex(6), error)


def _leave_mark(folder: CheckpointFolder, run: str, rank: int) -> str | None:
    """Write a file by which other hosts can tell that they share the folder. Return the error, if that fails."""
    try:
        if rank == 0:  # first, since that may be what has filled the disk
            folder.clear_work(but=run)
        files.write_bytes(folder.work_path(run, "seen-by", str(rank)), b"\n")
    except Exception as error:  # the clients of object stores have errors of their own
        return str(error)
    return None


def _read_disk(folder: CheckpointFolder, run: str, rank: int) -> _Disk:
    try:
        marks = folder.names_in(folder.work_path(run, "seen-by"))
        first = min([rank, *(int(name) for name in marks if name.isdigit())])
        if first != rank:
            return _Disk(first, None)
        folder.clear_work(but=run)
        for checkpoint in folder.checkpoints():
            if checkpoint.is_whole:
                break
            if checkpoint.damage:
                path = console.relative_to_cwd(folder.path(checkpoint.name))
                log(f"warning: {path} is damaged, and is passed over: {checkpoint.damage}.")
        else:
            checkpoint = None
        if warning := failures.warning(folder):
            log(f"warning: {warning}")
        return _Disk(rank, checkpoint)
    except Exception as error:
        return _Disk(rank, None, str(error))


def _copy(
    ranks: Ranks,
    folder: CheckpointFolder,
    run: str,
    checkpoint: Checkpoint,
    source: int,
    targets: list[int],
    hosts: list[str],
) -> None:
    """Send a checkpoint from the disk of rank ``source`` to those of ``targets``, over the process group."""
    partial = folder.partial_path(run, checkpoint.name)
    if ranks.rank == source:
        log(f"copying {checkpoint.name} to {_name_hosts(targets, hosts)}, which cannot see this host's dirpath")
    error = None
    with track(Task("copying the checkpoint", unit="bytes")) as task, ExitStack() as stack:
        own = (
            stack.enter_context(folder.filesystem.open(folder.path(checkpoint.name))) if ranks.rank == source else None
        )
        while data := ranks.broadcast(own and own.read(_COPY_BYTES), source):
            task.done += len(data)
            try:
                if ranks.rank in targets and error is None:
                    with folder.filesystem.open(partial, "ab") as file:
                        file.write(data)
            except OSError as cause:
                error = str(cause)
        try:
            if ranks.rank in targets and error is None:
                folder.commit(run, checkpoint)
                folder.prune(run, keep=2)
        except OSError as cause:
            error = str(cause)
        _raise_any(ranks.gather(error), hosts, folder, f"copy {checkpoint.name} to")


def _raise_any(errors: list[str | None], hosts: list[str], folder: CheckpointFolder, action: str) -> None:
    if failed := [rank for rank, error in enumerate(errors) if error]:
        where = f" on {_name_hosts(failed, hosts)}" if len(hosts) > 1 else ""
        raise OSError(f"Recovery cannot {action} dirpath {folder.dirpath}{where}: {errors[failed[0]]}")


def _name_hosts(ranks: Iterable[int], hosts: list[str]) -> str:
    by_host: dict[str, list[int]] = {}
    for rank in ranks:
        by_host.setdefault(hosts[rank], []).append(rank)
    named = [f"{host} ({name_ranks(own)})" for host, own in by_host.items()]
    hidden = len(named) - _MAX_NAMED_HOSTS
    return ", ".join(named[:_MAX_NAMED_HOSTS]) + (f" and {hidden} more hosts" if hidden > 0 else "")
