"""Tells whether the training thread's collectives are moving, and what the recorder holds. It reads no file."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lightning_collguard._internals.compat import backends, calls, process_groups
from lightning_collguard._internals.compat.backends import Backend
from lightning_collguard._internals.compat.flight_recorder import RecordedCall, Recorder
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.guarding.probes import other_threads

Counts = dict[tuple[str, str], tuple[int, int]]
"""The last operation enqueued and the last completed, by recorder and the recorder's number for the group."""

_ATTRIBUTE_AFTER = 1.0
"""Finding out which thread moved a group takes a dump. That is done only when nothing else has moved for this long."""
_ATTRIBUTION_SHARE = 0.05
"""Dumps may take this share of the wall time, since each holds the GIL."""


@dataclass(frozen=True)
class Operation:
    """Pairs a recorded operation with the key of the backend that it belongs to."""

    key: str
    entry: RecordedCall


class CollectiveProbe:
    """Polls the counters of all backends, and reads their recorders on demand. One thread uses it.

    Collectives that another thread runs on a group of its own are not the training thread's progress, and do not make
    its wait any younger.
    """

    def __init__(self) -> None:
        self.moved_at = time.monotonic()
        """When the training thread last entered or completed a collective."""
        self._entry_counts: dict[str, int] = {}
        self._counts: Counts = {}
        self._on_device: set[str] = set()
        self._operations: list[Operation] | None = None
        """The recorders' entries, read at most once while nothing moves."""
        self._newest: dict[str, RecordedCall] = {}
        self._group_ids: dict[tuple[str, str], str] = {}
        self._foreign: set[str] = set()
        """The backends on which only other threads were calling, when that was last checked."""
        self._next_attribution = 0.0

    def poll(self, now: float, thread: int, marked_at: float) -> bool:
        """Return whether the training ``thread`` has entered or completed an operation since the last poll.

        ``marked_at`` is when it last showed any other progress.
        """
        live = live_backends()
        entry_counts: dict[str, int] = {}
        with warn_on_error("cannot count collectives, so only the flight recorder shows them as progress"):
            entry_counts = {key: count for key, each in live.items() if (count := each.entry_count()) is not None}
        counts = {(each.backend, key): pair for each in _recorders(live) for key, pair in each.status().items()}
        self._on_device = {each.recorder.backend for each in live.values() if each.on_device and each.recorder}
        moved = {key for key, count in entry_counts.items() if count != self._entry_counts.get(key)}
        moved_ids = {key for key, pair in counts.items() if pair != self._counts.get(key)}
        self._entry_counts, self._counts = entry_counts, counts
        if not moved and not moved_ids:
            return False
        self._operations = None
        if now - marked_at < _ATTRIBUTE_AFTER:
            self._foreign = set()
        elif now >= self._next_attribution:
            self._attribute(now, live, thread)
        if (moved | {self._group_ids.get(key, "") for key in moved_ids}) <= self._foreign:
            return False
        self.moved_at = now
        return True

    @property
    def device_counts(self) -> Counts:
        """The counts of the groups where Python runs ahead of the operations."""
        return {key: pair for key, pair in self._counts.items() if key[0] in self._on_device}

    @property
    def may_be_in_flight(self) -> bool:
        """Whether the counters suggest that reading the recorders would show an operation in flight."""
        return any(enqueued != completed for enqueued, completed in self._counts.values())

    def in_flight(self, live: Mapping[str, Backend]) -> list[Operation]:
        """Return the operations in flight, oldest first."""
        if self._operations is None:
            self._operations = read(live, lambda recorder: recorder.recent_entries())
        return [each for each in self._operations if each.entry.in_flight and each.key in live]

    def entered(self, live: Mapping[str, Backend]) -> dict[str, int]:
        """Return the last collective entered on each backend, where that is known without another dump."""
        recorded = {each.key: each.entry.seq for each in self._operations or ()}
        entered = {}
        for key, backend in live.items():
            count = self._entry_counts.get(key)
            if backend.recorder is None:
                continue
            if backend.counts_only_collectives:
                if count is not None:
                    entered[key] = count
            elif self._operations is not None and (key in recorded or count == 0):
                # The entries may be those of an older group that had the same name.
                entered[key] = recorded[key] if count is None else min(recorded.get(key, 0), count)
        return entered

    def has_sent_or_received(self, live: Mapping[str, Backend]) -> bool:
        """Whether a send or receive may be pending that the recorder does not show. gloo counts those too."""
        entered = self.entered(live)
        return any(
            count != entered.get(key)
            for key, count in self._entry_counts.items()
            if key in live
            if not live[key].on_device
        )

    def _attribute(self, now: float, live: Mapping[str, Backend], thread: int) -> None:
        """Find the backends whose latest operations all came from other threads, which may have ended since."""
        others = [view for view in other_threads.program_threads().values() if view.ident != thread]
        if not others:
            self._foreign = set()
            return
        started = time.thread_time()
        ours: dict[str, bool] = {}
        newest: dict[str, RecordedCall] = {}
        self._operations = read(live, lambda recorder: recorder.entries())
        for each in self._operations:
            entry, known = each.entry, self._newest.get(each.key)
            recorder = live[each.key].recorder
            self._group_ids[recorder.backend if recorder else "", entry.group_id] = each.key
            newest[each.key] = entry
            if known is not None and (entry.seq > known.seq or (entry.p2p and entry.seq == known.seq)):
                ours[each.key] = ours.get(each.key, False) or _is_ours(entry, thread)
        self._newest = newest
        foreign = {key for key, entry in newest.items() if not ours.get(key, _is_ours(entry, thread))}
        for view in others:  # gloo does not record sends and receives
            if (call := calls.blocking_call(view.frame)) and call.group is not None and not call.is_recorded:
                foreign.update(key for key, each in live.items() if each.group is call.group and key not in ours)
        self._foreign = foreign
        self._next_attribution = now + (time.thread_time() - started) / _ATTRIBUTION_SHARE


def _is_ours(entry: RecordedCall, thread: int) -> bool:
    """Whether the training ``thread`` is behind ``entry``. Older releases do not record the thread."""
    return entry.thread in (thread, 0) or entry.in_backward


def live_backends() -> dict[str, Backend]:
    """Return the live backends by key; none while the default group is being destroyed, or if torch has changed."""
    with warn_on_error("cannot tell which backends are in use, so diverged ranks will show as stalled"):
        return backends.live() if process_groups.initialized() else {}
    return {}


def read(live: Mapping[str, Backend], dump: Callable[[Recorder], list[RecordedCall]]) -> list[Operation]:
    """Return what ``dump`` gives for each recorder in use, less the entries of groups that are gone."""
    keys = {(each.recorder, str(each.group.group_name)): key for key, each in live.items()}
    return [
        Operation(keys[recorder, entry.group], entry)
        for recorder in _recorders(live)
        for entry in dump(recorder)
        if (recorder, entry.group) in keys
    ]


def _recorders(live: Mapping[str, Backend]) -> list[Recorder]:
    return list(dict.fromkeys(recorder for backend in live.values() if (recorder := backend.recorder)))
