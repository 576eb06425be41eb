"""The guard's keys in the job's own store. Any call here may block for ever, so only the link thread makes them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning_collguard.probes.processes import ProcessId
from lightning_collguard.protocol import codec
from lightning_collguard.protocol.messages import Heartbeat
from lightning_collguard.utils.text import Spans

_BULLETIN, _ALARM = "collguard/bulletin", "collguard/alarm"
_BACKEND_KEY = re.compile(r"default_pg/+\w+//(cpu|cuda)//")


@dataclass(frozen=True)
class ShutdownCommand:
    """End the job."""

    report: str
    """The incident file's name."""
    silent: Spans = ()
    """Ranks that will not hear this, and that a neighbour has to kill."""
    listeners: int = 0


@dataclass(frozen=True)
class ControlMessage:
    """What the judge tells every rank."""

    judge: int = -1
    """-1: the seat is vacant."""
    stamp: str = ""
    """Differs in every bulletin, which is how ranks know that the judge lives."""
    readings: int = 0
    """How often the judge has read all beats."""
    checked: bool = False
    """The start-up checks have been made."""
    idle: bool = False
    """No rank is running, and no verdict is to come."""
    parted: bool = False
    """Rank 0 is the last one still connected."""
    steady: bool = False
    probing: bool = False
    """Some rank waits."""
    standstill: float = 0.0
    holding: bool = False
    """An emergency checkpoint is being written."""
    busy: bool = False
    """A verdict is on its way, so the seat is not to be taken from a judge who lives."""
    closing: bool = False
    """The verdict is fatal."""
    request: int = 0
    asked: Spans = ()
    depth: int = 0
    spoken: int = 0
    warned: tuple[str, ...] = ()
    lone: float = 0.0
    longest_step: float | None = None
    window: int = 0
    """Every rank is to send the times of its last steps before this one."""
    report_dir: str = ""
    order: ShutdownCommand | None = None


@dataclass(frozen=True)
class Inbound:
    bulletin: bytes
    cards: bytes
    first: bytes
    """Rank 0's beat: the store may be lost with that rank, and then this is all that is known of it."""
    alarm: bytes
    """Changes when some rank has news that cannot wait for the judge's next reading."""


class Channel:
    def __init__(self, store: Any, rank: int, host: str) -> None:
        self._store, self._rank = store, rank
        self._news = [_BULLETIN, f"collguard/host/{host}", _key("beat", 0), _ALARM]
        self._present: set[str] = set()
        self._alarmed_by: object = None

    def count_attempt(self) -> int:
        """How many processes have held this rank. Under torchrun the keys of earlier attempts survive."""
        return int(self._store.add(_key("attempts", self._rank), 1))

    def join(self, card: ProcessId | None) -> None:
        for key in self._news:  # reading a missing key would block
            self._store.append(key, b"")
        if card is not None:
            self._store.append(self._news[1], codec.encode(card) + b"\n")

    def send(self, kind: str, data: bytes) -> None:
        self._store.set(_key(kind, self._rank), data)

    def send_beat(self, heartbeat: Heartbeat) -> None:
        self.send("beat", codec.encode(heartbeat))
        cause = (heartbeat.state, heartbeat.process_statuses) if heartbeat.alarming else None
        if cause not in (None, self._alarmed_by):
            self._store.set(_ALARM, f"{self._rank}/{heartbeat.count}")
        self._alarmed_by = cause

    def news(self) -> Inbound:
        return Inbound(*map(bytes, self._store.multi_get(self._news)))

    def read(self, kind: str, ranks: Iterable[int]) -> dict[int, bytes]:
        """What these ranks have sent, leaving out the ones that have sent nothing."""
        keys = {rank: _key(kind, rank) for rank in ranks}
        self._find([key for key in keys.values() if key not in self._present])
        keys = {rank: key for rank, key in keys.items() if key in self._present}
        return dict(zip(keys, map(bytes, self._store.multi_get(list(keys.values()))), strict=True)) if keys else {}

    def post(self, previous: bytes, bulletin: ControlMessage) -> bytes | None:
        """Replace the bulletin, unless another rank has since ``previous``. Only one rank can so hold the seat."""
        data = codec.encode(bulletin)
        return data if bytes(self._store.compare_set(_BULLETIN, previous, data)) == data else None

    def acknowledge(self, order: ShutdownCommand, count: int) -> int:
        """Add ``count`` to the ranks that have heard ``order``, and return the sum."""
        return int(self._store.add(f"collguard/heard/{order.report}", count))

    def clear_for_restart(self) -> None:
        """torchrun's store outlives the job, and a restarted backend would dial the addresses left in it."""
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            with suppress(AttributeError, RuntimeError):
                base = self._store
                while hasattr(base, "underlying_store"):
                    base = base.underlying_store
                for key in filter(_BACKEND_KEY.match, base.list_keys()):
                    base.delete_key(key)

    def _find(self, keys: list[str]) -> None:
        if keys and self._store.check(keys):
            self._present.update(keys)
        elif len(keys) > 1:
            self._find(keys[: len(keys) // 2])
            self._find(keys[len(keys) // 2 :])


def _key(kind: str, rank: int) -> str:
    return f"collguard/{kind}/{rank}"
