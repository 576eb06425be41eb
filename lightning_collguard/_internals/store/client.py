"""Connects to the job's store, and names the guard's keys in it."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Protocol

import torch.distributed as dist

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.store.directory import DirectoryStore

PREFIX = "collguard"


class Store(Protocol):
    """Lists the part of ``torch.distributed.Store`` that this package uses."""

    def set(self, key: str, value: bytes, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def append(self, key: str, value: bytes, /) -> None: ...
    def add(self, key: str, amount: int, /) -> int: ...
    def compare_set(self, key: str, expected: bytes, desired: bytes, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...
    def multi_get(self, keys: list[str], /) -> Sequence[bytes]: ...


def key(*parts: object) -> str:
    """Return the name of one of the guard's keys. All are ``collguard/<purpose>/...``."""
    return "/".join([PREFIX, *map(str, parts)])


def count_attempt(store: Store | dist.Store, rank: int, purpose: str = "training") -> int:
    """Return how many processes have held ``rank``, this one included. Call it once in each.

    torchrun's store keeps its keys across restarts, and torchrun's own count of those differs between hosts.
    """
    return store.add(key("attempts", purpose, rank), 1)


def connect(job_store: dist.Store, world_size: int) -> Store:
    """Open a connection for heartbeats. This may block for ever if the store's host has stopped.

    A client has one lock, so sharing torch's would block the job. A ``FileStore`` keeps every value that it was ever
    given, so its heartbeats go to a folder beside it.
    """
    base = process_groups.base_store(job_store)
    if isinstance(base, dist.FileStore):
        return DirectoryStore.beside(base.path, job_store, key("directory"), world_size)  # type: ignore[attr-defined]
    return process_groups.second_client(job_store)  # type: ignore[return-value]  # torch's stubs omit bytes


def address_of(store: Store) -> tuple[str, int] | None:
    """Return the host and the port of the store's server; ``None`` for a store that has no server."""
    base = process_groups.base_store(store)  # type: ignore[arg-type]
    return (base.host, base.port) if isinstance(base, dist.TCPStore) else None


def is_refused(address: tuple[str, int]) -> bool:
    """Whether the host answers that nothing listens at ``address``. A host that is down, or cut off, does not."""
    try:
        socket.create_connection(address, timeout=1.0).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
