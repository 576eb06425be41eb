"""Gathers bytes from every rank on rank 0 through the job's store, with no collective and no unbounded wait.

It makes only store calls that return at once, so it can share torch's client; a new connection can take seconds. The
calls still run on a thread, because no timeout holds on a store whose host has stopped.

torchrun's store keeps the keys of earlier attempts. So each rank publishes a random id when it first joins, and signs
what it writes with that id. Whatever has another signature was left by an earlier process, and is ignored.
"""

from __future__ import annotations

import json
import secrets
import time
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch.distributed as dist

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.store.client import Store, key
from lightning_collguard._internals.utils import threads
from lightning_collguard._internals.utils.log import log

T = TypeVar("T")

PART_BYTES = 4 * 2**20
"""Data is sent in parts of this size, because a value over 8 MiB resets the store's connection."""
MAX_PARTS = 256
STORE_TIMEOUT = 2.0
"""Seconds to wait for a few small store calls."""
_TRANSFER_GRACE = 1.0
"""Seconds by which a transfer that is under way may overrun a gather's timeout."""
_FIRST_POLL = 0.001
_SLOWEST_POLL = 0.1
_WARNING = "cannot pass loader state between ranks, so checkpoints will resume inexactly"


@dataclass
class GroupMember:
    """Describes this process as a rank of one default process group."""

    rank: int
    world_size: int
    get_store: Callable[[], Store | None]
    """Returns ``None`` once the group is destroyed. Keeping the store itself would keep its port open."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    """Does not come from the generators that the user has seeded, and does not advance them."""
    gathers: Counter[str] = field(default_factory=Counter)
    """How many it has made for each purpose."""


_members: weakref.WeakKeyDictionary[dist.ProcessGroup, GroupMember] = weakref.WeakKeyDictionary()


def this_member() -> GroupMember:
    """Return this process's place in the default process group; with no group, that of a job of one."""
    if not process_groups.initialized():
        return sole_member()
    return _members.setdefault(process_groups.world(), GroupMember(dist.get_rank(), dist.get_world_size(), _job_store))


def sole_member() -> GroupMember:
    """Return the only rank of a job of one, which never touches a store."""
    return GroupMember(rank=0, world_size=1, get_store=lambda: None)


def _job_store() -> Store | None:
    return cast(Store, process_groups.default_store()) if process_groups.initialized() else None


class StoreGather:
    """Passes data to rank 0, and logs messages once for the whole job.

    Every rank makes one at the same point of the program, which gives them the same name for it. A barrier must lie
    between that point and the first :meth:`collect`, so that rank 0 knows every rank's id by then.
    """

    def __init__(self, purpose: str, member: GroupMember) -> None:
        self.rank = member.rank
        self.world_size = member.world_size
        self._member = member
        self._calls: Counter[tuple[str, str]] = Counter()
        self._logged: set[str] = set()
        if not member.gathers:
            self._with_store(lambda store: store.set(_id_key(self.rank), member.id.encode()), STORE_TIMEOUT)
        member.gathers[purpose] += 1
        self._name = f"{purpose}/{member.gathers[purpose]}"

    def collect(self, series: str, moment: str, data: bytes, timeout: float) -> dict[int, bytes]:
        """Return the data of each rank that makes the matching call within ``timeout``; off rank 0, only its own.

        A rank's n-th call with a given ``series`` and ``moment`` matches the other ranks' n-th. So a call that rank 0
        makes alone disturbs no other series and no other moment.

        Args:
            series: One of a few kinds of call. The store keeps the latest data of each.
            moment: Where the program stands, in words that are the same on every rank.
            data: This rank's.
            timeout: In seconds. Only rank 0 waits for the others.
        """
        number = self._calls[series, moment]
        self._calls[series, moment] += 1
        tag = f"{self._name}/{moment}/{number}"
        # Two slots take turns, so that a rank that is one call ahead leaves the data that rank 0 has yet to read.
        slot = f"{series}/{number % 2}"
        received = {self.rank: data}
        deadline = time.monotonic() + timeout
        if self.rank == 0:
            self._with_store(
                lambda store: self._receive(store, slot, tag, received, deadline), timeout + _TRANSFER_GRACE
            )
        else:
            self._with_store(lambda store: self._send(store, slot, tag, data), timeout + _TRANSFER_GRACE)
        return dict(received)  # a copy, since a thread that was given up on may still add to it

    def log_once(self, topic: str, message: str) -> None:
        """Log ``message`` on the first rank that has something to say on ``topic``. Without the store, on each."""
        if topic in self._logged:
            return
        self._logged.add(topic)
        if self._with_store(lambda store: self._claim(store, topic), STORE_TIMEOUT) is not False:
            log(message)

    def _with_store(self, work: Callable[[Store], T], timeout: float) -> T | None:
        """Return ``work(store)``; ``None`` if there are no other ranks, or it fails or takes too long."""

        def run() -> T | None:
            store = self._member.get_store()
            return None if store is None else work(store)

        return threads.run_with_timeout(_WARNING, run, timeout) if self.world_size > 1 else None

    def _claim(self, store: Store, topic: str) -> bool:
        """Whether this rank is the first of this attempt to claim ``topic``."""
        name = key("gather", "logged", self._name, topic)
        own_claim = json.dumps([self.rank, self._member.id]).encode()
        claim = store.compare_set(name, b"", own_claim)
        if claim != own_claim and not self._is_current(store, *json.loads(claim)):
            claim = store.compare_set(name, claim, own_claim)
        return claim == own_claim

    def _is_current(self, store: Store, rank: int, member_id: str) -> bool:
        """Whether ``member_id`` is that of the process that is now ``rank``."""
        return rank < self.world_size and _get(store, _id_key(rank)) == member_id.encode()

    def _send(self, store: Store, slot: str, tag: str, data: bytes) -> None:
        starts = range(0, len(data), PART_BYTES)
        for number, start in enumerate(starts):
            store.set(_data_key(self.rank, slot, number), data[start : start + PART_BYTES])
        header = [tag, self._member.id, len(starts), zlib.crc32(data)]
        store.set(_data_key(self.rank, slot, "header"), json.dumps(header).encode())

    def _receive(self, store: Store, slot: str, tag: str, received: dict[int, bytes], deadline: float) -> None:
        pause = _FIRST_POLL
        while True:
            for rank in range(self.world_size):
                if rank not in received and (data := self._read(store, rank, slot, tag)) is not None:
                    received[rank] = data
            if len(received) == self.world_size or time.monotonic() + pause >= deadline:
                return
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_POLL)

    def _read(self, store: Store, rank: int, slot: str, tag: str) -> bytes | None:
        """Return what ``rank`` has sent under ``tag`` in this attempt, if it is there."""
        header = _get(store, _data_key(rank, slot, "header"))
        if header is None:
            return None
        sent_tag, member_id, parts, checksum = json.loads(header)
        if sent_tag != tag or parts > MAX_PARTS or not self._is_current(store, rank, member_id):
            return None
        data = b"".join(store.get(_data_key(rank, slot, number)) for number in range(parts))
        return data if zlib.crc32(data) == checksum else None  # the sender may have begun to overwrite it


def _get(store: Store, name: str) -> bytes | None:
    """Return a key's value, or ``None``. ``store.get`` would wait for a missing key."""
    return store.get(name) if store.check([name]) else None


def _id_key(rank: int) -> str:
    return key("gather", "id", rank)


def _data_key(rank: int, slot: str, part: int | str) -> str:
    return key("gather", "data", rank, slot, part)
