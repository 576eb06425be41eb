"""Connects to the job's TCP store before there is a process group, for the doctor and the rendezvous."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist

from lightning_collguard._internals.store import client


class StoreConnection:
    """Reads and writes keys under ``collguard/<purpose>/``.

    Any call may raise ``RuntimeError``, and blocks for ever if the store's host has stopped. Try the port with
    ``sockets.connection_error`` first, since torch prints a page of C++ frames
    when it cannot connect.

    Args:
        address: The store's host.
        port: The store's port.
        purpose: Keeps these keys apart from the guard's others.
        timeout: Seconds that torch allows for connecting, and for each call.
        is_host: Start the store in this process.
    """

    def __init__(self, address: str, port: int, purpose: str, timeout: float, *, is_host: bool = False) -> None:
        self._purpose = purpose
        # With no world size, a client does not count as one of the ranks that the store is waiting for.
        self._store = dist.TCPStore(
            address, port, is_master=is_host, timeout=timedelta(seconds=timeout), wait_for_workers=False
        )

    def set(self, *name: object, value: str = "") -> None:
        """Set the key whose parts are ``name``."""
        self._store.set(self._key(*name), value)

    def has(self, *name: object) -> bool:
        """Whether the key has been set. This does not wait for it."""
        return self._store.check([self._key(*name)])

    def get(self, *name: object) -> bytes | None:
        """Return the key's value, or ``None`` if it has not been set. This does not wait for it."""
        return self._store.get(self._key(*name)) if self.has(*name) else None

    def delete(self, *name: object) -> None:
        """Remove the key, if it has been set."""
        self._store.delete_key(self._key(*name))

    def begin_attempt(self, rank: int) -> None:
        """Keep this process's keys apart from those that an earlier one with the same rank has left in the store."""
        self._purpose += f"/{client.count_attempt(self._store, rank, self._purpose)}"

    def as_torch_store(self, name: str, timeout: float) -> dist.Store:
        """Return a store for torch's own use, on a connection of its own, whose keys all lie under ``name``."""
        other = StoreConnection(self._store.host, self._store.port, self._purpose, timeout)
        return dist.PrefixStore(self._key(name), other._store)

    def _key(self, *name: object) -> str:
        return client.key(self._purpose, *name)
