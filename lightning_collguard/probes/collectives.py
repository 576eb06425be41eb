"""This rank's collectives as the watch thread sees them: whether they move, which one it waits in, their history."""

from __future__ import annotations

import time
from dataclasses import replace
from types import FrameType
from typing import Any

from lightning_collguard.compat import calls, flight_recorder, process_groups
from lightning_collguard.compat.flight_recorder import Entry
from lightning_collguard.probes import stacks
from lightning_collguard.protocol.messages import Site, Trace, Wait
from lightning_collguard.timeouts import Timeouts
from lightning_collguard.utils.log import warn_on_error
from lightning_collguard.utils.text import Spans, to_spans


class Collectives:
    """Only the watch thread uses this."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._moved_at = time.monotonic()
        self._names: set[str] = set()
        self._counts: dict[str, int] = {}
        self._status: dict[tuple[str, str], tuple[int, int]] = {}
        self._entries: list[Entry] | None = None
        """The recorder's entries, read at most once while nothing moves."""
        self._recorded: dict[str, bool] = {}
        self._backends: set[str] = set()
        self._call: tuple[object, float] = (None, 0.0)
        self._processor = (time.monotonic(), time.process_time(), False)

    def moved(self, now: float) -> bool:
        """Whether an operation was entered or has completed since the last call."""
        live, counts, status = process_groups.live_groups(), {}, {}
        self._names = set(live)
        with warn_on_error("cannot count collectives, so they no longer show as progress"):
            counts = {name: process_groups.entry_count(group) for name, group in live.items()}
        with warn_on_error("cannot tell which backends are in use, so diverged ranks will show as stalled"):
            found = {
                "nccl" if process_groups.is_nccl(b) else "gloo"
                for group in live.values()
                for b in process_groups.backends(group)
            }
            self._recorded.update({name: flight_recorder.available(name) for name in found - self._recorded.keys()})
            self._backends = {name for name in found if self._recorded[name]}
            status = {
                (name, key): pair for name in self._backends for key, pair in flight_recorder.status(name).items()
            }
        if (counts, status) == (self._counts, self._status):
            return False
        self._counts, self._status, self._moved_at, self._entries = counts, status, now, None
        return True

    def on_device(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Enqueued and completed operations of the groups where Python runs ahead of them."""
        return {key: pair for key, pair in self._status.items() if key[0] == "nccl"}

    def quiet_for(self, now: float) -> float:
        return now - self._moved_at

    def wait(self, now: float, thread: int, frame: FrameType | None, *, thorough: bool) -> Wait | None:
        """The operation that holds the training thread up. ``thorough`` reads the recorder on no suspicion."""
        call = calls.blocking_call(frame) if frame else None
        pending = any(enqueued != completed for enqueued, completed in self._status.values())
        in_flight = [entry for entry in self._read() if entry.in_flight] if thorough or pending or call else []
        ours = [entry for entry in in_flight if entry.thread == thread or entry.in_backward]
        # A backward pass that is still computing may yet join the operation that the others wait in.
        inside = frame is not None and calls.may_wait(frame) and (self._idle(now) or call is not None)
        if ours and not (call and call.endless and ours[0].backend == "gloo"):
            return self._from_recorder(now, ours, call, inside)
        if call is None and inside and not self._backends:
            call = calls.Call("collective")  # with no recorder, the stack is all there is to go on
        if call is not None and frame is not None:
            return self._from_stack(now, call, (id(frame), frame.f_lasti))
        # Another thread's operation has an opened timeout too, so it needs a deadline.
        return self._from_recorder(now, in_flight, None, False) if in_flight else None

    def failed_wait(self) -> Wait:
        """The operation that has just raised: the last one entered."""
        last = [entry for backend in self._backends for entry in flight_recorder.entries(backend)[-1:]]
        name = last[0].group if last and last[0].group in self._names else ""
        if not name:
            return Wait("collective", "", (), 0.0, self._timeouts.unguarded(""))
        return replace(self._from_recorder(self._moved_at, last[:1], None, False), cap=None)

    def entered(self) -> dict[str, int]:
        """The last collective entered on each group, where that is known without reading the recorder again."""
        live, entered = process_groups.live_groups(), {}
        for name, count in self._counts.items():
            kinds = (
                {process_groups.is_nccl(backend) for backend in process_groups.backends(live[name])}
                if name in live
                else set()
            )
            if kinds == {True} and "nccl" in self._backends:
                entered[name] = count
            elif kinds == {False} and self._entries is not None and "gloo" in self._backends:
                last = next((entry.seq for entry in reversed(self._entries) if entry.group == name), None)
                if last is not None or count == 0:
                    entered[name] = min(last or 0, count)
        return entered

    def histories(self, *, deep: bool) -> tuple[tuple[Site, ...], dict[str, Trace], bool]:
        """Sites, traces, and whether call sites were left out: NCCL's first dump with stacks can take seconds."""
        sites: dict[Site, int] = {}
        known: dict[object, int] = {}
        traces: dict[str, Trace] = {}
        for backend in sorted(self._backends):
            runs: dict[str, tuple[int, list[int]]] = {}
            for entry in flight_recorder.entries(backend, stacks=deep or backend == "gloo"):
                if entry.p2p or entry.group not in self._names:
                    continue
                key = (entry.name, entry.shape, entry.frames)
                if key not in known:
                    site = stacks.site(entry.name, entry.frames, entry.shape, entry.nbytes)
                    known[key] = sites.setdefault(site, len(sites))
                last, run = runs.get(entry.group, (-1, []))
                if entry.seq != last:  # a coalesced operation has several entries
                    run = run if entry.seq == last + 1 else []  # a gap: an older group had this name
                    run.append(known[key])
                    runs[entry.group] = (entry.seq, run)
            traces.update({name: Trace(last, tuple(run)) for name, (last, run) in runs.items()})
        return tuple(sites), traces, "nccl" in self._backends and not deep

    def _read(self) -> list[Entry]:
        if self._entries is None:
            found = [
                entry for name in self._backends for entry in flight_recorder.entries(name, active_only=name == "nccl")
            ]
            self._entries = [entry for entry in found if entry.group in self._names]
        return self._entries

    def _from_recorder(self, now: float, entries: list[Entry], call: calls.Call | None, inside: bool) -> Wait:
        # A device runs operations in order, while a thread on gloo waits for the one that it started last.
        group = (entries[0] if entries[0].backend == "nccl" else entries[-1]).group
        entry = next(entry for entry in entries if entry.group == group)
        members = self._members(process_groups.live_groups().get(group))
        own_timeout = call.timeout if call and call.timeout else 0.0
        return Wait(
            op=entry.name,
            group=group,
            members=self._peer(entry.name, members) if entry.p2p else members,
            age=now - self._moved_at,
            timeout=max(self._timeouts.unguarded(group), own_timeout),
            cap=own_timeout or self._timeouts.of_operation(entry),
            seq=None if entry.p2p else entry.seq,
            shape="" if "barrier" in entry.name else entry.shape,
            nbytes=entry.nbytes,
            blocked=inside and not entry.p2p and all(other.group == group for other in entries),
        )

    def _from_stack(self, now: float, call: calls.Call, place: object) -> Wait:
        if self._call[0] != (place, call.op, self._moved_at):
            self._call = ((place, call.op, self._moved_at), now)
        group = call.group or process_groups.world()
        name = "" if call.endless else group.group_name
        members = self._members(group)
        if call.op in ("send", "recv", "wait", "collective", "new_group"):
            members = () if call.peer is None else to_spans([call.peer])
        # Where the group is unknown, no wait is cut short: it gets the longest timeout of any.
        names = self._names if call.op in ("wait", "collective") else [name]
        timeout = None if call.endless else max([call.timeout or 0.0, *map(self._timeouts.unguarded, names)])
        return Wait(call.op, name, members, now - self._call[1], timeout, blocked=call.op == "rank_zero_first")

    def _idle(self, now: float) -> bool:
        """Whether the process has been all but asleep."""
        then, used, idle = self._processor
        if now - then >= 0.2:
            idle = time.process_time() - used < 0.5 * (now - then)
            self._processor = (now, time.process_time(), idle)
        return idle

    @staticmethod
    def _members(group: Any) -> Spans:
        return () if group is None else to_spans(process_groups.members(group))

    @staticmethod
    def _peer(name: str, members: Spans) -> Spans:
        """NCCL names a send ``send 0->1``, by the ranks' places in the group."""
        ranks = [rank for span in members for rank in range(*span)]
        other = name.replace("<-", "->").rpartition("->")[2]
        return to_spans([ranks[int(other)]]) if other.isdigit() and int(other) < len(ranks) else ()
