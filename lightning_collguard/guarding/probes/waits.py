"""Finds the operation that a rank waits in, from its flight recorder and its stack. It reads no file."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from types import FrameType

from msgspec.structs import replace

from lightning_collguard._internals.compat import calls, process_groups
from lightning_collguard._internals.compat.backends import Backend
from lightning_collguard._internals.compat.calls import Call
from lightning_collguard._internals.protocol.messages import Wait
from lightning_collguard._internals.utils.text import Spans, to_spans
from lightning_collguard.guarding.probes import collectives
from lightning_collguard.guarding.probes.collectives import CollectiveProbe, Operation
from lightning_collguard.guarding.timeouts import Timeouts

_CPU_WINDOW = 0.2
_ASLEEP = 0.5
"""A process that uses less than this share of one core is waiting, and not computing."""


class WaitProbe:
    """Describes the wait of one rank. One thread uses it, and polls ``collectives`` first."""

    def __init__(self, timeouts: Timeouts) -> None:
        self.collectives = CollectiveProbe()
        self._timeouts = timeouts
        self._call: tuple[object, float] = (None, 0.0)
        """The call that the stack last showed, and since when."""
        self._cpu = (time.monotonic(), time.process_time(), False)
        self._timed_out: dict[str, int] = {}
        """The last collective that the guard has made fail, by backend. torch 2.16 never retires a failed one."""

    def find(self, now: float, thread: int, frame: FrameType | None, *, thorough: bool) -> Wait | None:
        """Return the operation that holds the training thread up; failing that, any that is in flight.

        Args:
            now: The time.
            thread: The training thread.
            frame: Its innermost frame.
            thorough: Read the recorders even if neither the counters nor the stack suggest a wait.
        """
        live = collectives.live_backends()
        call = calls.blocking_call(frame) if frame else None
        suspected = thorough or call is not None or self.collectives.may_be_in_flight
        in_flight = [each for each in self.collectives.in_flight(live) if self._counts(each, live)] if suspected else []
        ours = [each for each in in_flight if each.entry.thread == thread or each.entry.in_backward]
        at_wait_site = frame is not None and (call is not None or calls.may_wait(frame))
        # A backward pass that is still computing may yet join the operation that the others wait in.
        asleep = at_wait_site and (self._is_asleep(now) or call is not None)

        if operation := _awaited(ours, call, live):
            blocked = asleep and self._is_only_wait(operation, ours, call, live)
            return self._from_recorder(now, operation, live, call, blocked=blocked, passive=not at_wait_site)
        # With no recorder, the stack is all there is to go on. Not on a device: a wait for that spins, so a backward
        # pass that sleeps is waiting for something else, such as torch.compile's workers.
        if call is None and asleep and not all(each.recorder or each.on_device for each in live.values()):
            call = Call(calls.UNKNOWN_COLLECTIVE)
        if call is not None and frame is not None:
            return self._from_stack(now, call, (id(frame), frame.f_lasti), live)
        if operation := _awaited(in_flight, None, live):  # another thread's timeout has been extended too
            return self._from_recorder(now, operation, live, None, blocked=False, passive=True)
        return None

    def failed_wait(self, thread: int) -> Wait:
        """Return the operation that has just raised on ``thread``, which is the last one that it entered."""
        live = collectives.live_backends()
        recorded = collectives.read(live, lambda recorder: recorder.entries())
        ours = [each for each in recorded if each.entry.thread in (thread, 0) or each.entry.in_backward]
        if not ours:
            return Wait(calls.UNKNOWN_COLLECTIVE, "", (), 0.0, self._timeouts.unguarded())
        wait = self._from_recorder(self.collectives.moved_at, ours[-1], live, None, blocked=False, passive=False)
        return replace(wait, torch_timeout=None)

    def time_out(self, wait: Wait) -> None:
        """Make ``wait`` fail with torch's own timeout error, if its backend can do that."""
        backend = collectives.live_backends().get(wait.group)
        if backend is not None and wait.seq is not None and not backend.on_device:
            self._timed_out[wait.group] = self.collectives.entered({wait.group: backend}).get(wait.group, wait.seq)
            backend.time_out()

    def _counts(self, operation: Operation, live: Mapping[str, Backend]) -> bool:
        """Whether an operation in flight has a timeout that is running. A send on gloo has none until it is awaited."""
        if live[operation.key].on_device:
            return True
        return not operation.entry.p2p and operation.entry.seq > self._timed_out.get(operation.key, -1)

    def _is_only_wait(
        self, operation: Operation, ours: Sequence[Operation], call: Call | None, live: Mapping[str, Backend]
    ) -> bool:
        """Whether a training thread that is asleep at a wait is surely waiting for ``operation``."""
        backend = live[operation.key]
        if call is not None and call.group_is_known and not backend.on_device:
            return True  # _awaited() chose it by the call's group
        if operation.entry.p2p or any(other.key != operation.key for other in ours):
            return False
        if call is not None and call.group_is_known:
            return call.needs_whole_group and _is_group_of(call, backend)
        return not (call is not None and self.collectives.has_sent_or_received(live))

    def _from_recorder(
        self,
        now: float,
        operation: Operation,
        live: Mapping[str, Backend],
        call: Call | None,
        *,
        blocked: bool,
        passive: bool,
    ) -> Wait:
        """Describe a recorded operation. ``passive``: the training thread is not at a place where it waits."""
        entry, backend = operation.entry, live[operation.key]
        members = process_groups.members(backend.group)
        group = self._timeouts.of_group(operation.key)
        call_timeout = call.timeout if call else None
        timeout = max(self._timeouts.unguarded(operation.key), call_timeout or 0.0)
        torch_timeout = call_timeout or self._recorded_timeout(operation, backend)
        error_after = None
        if backend.timeouts_are_catchable and group is not None:
            chosen = group.explicit or call_timeout is not None or (call is not None and call.may_be_repeated)
            if chosen or (passive and not backend.on_device):
                error_after = call_timeout or (group.own if group.explicit else timeout)
        elif group is not None and group.explicit and torch_timeout is not None:
            timeout = min(timeout, max(torch_timeout, group.own))
        return Wait(
            op=entry.name,
            group=operation.key,
            members=_peer(entry.name, members) if entry.p2p else to_spans(members),
            age=now - self.collectives.moved_at,
            timeout=timeout,
            torch_timeout=torch_timeout,
            seq=None if entry.p2p else entry.seq,
            shape="" if "barrier" in entry.name else entry.shape,
            nbytes=entry.nbytes,
            blocked=blocked,
            is_in_call=call is not None,
            error_after=error_after,
            on_device=backend.on_device,
        )

    def _recorded_timeout(self, operation: Operation, backend: Backend) -> float | None:
        """Return the operation's timeout, or ``None`` if the recorder gives only the group's first one."""
        timeout, group = operation.entry.timeout, self._timeouts.of_group(operation.key)
        if timeout is None or group is None or not group.recent or backend.records_true_timeout:
            return timeout
        return timeout if any(abs(timeout - value) < 0.01 for value in tuple(group.recent)) else None

    def _from_stack(self, now: float, call: Call, place: object, live: Mapping[str, Backend]) -> Wait:
        """Describe a call that the recorder does not show."""
        identity = (place, call.op, self.collectives.moved_at)
        if self._call[0] != identity:
            self._call = (identity, now)
        age = now - self._call[1]
        group = call.group or process_groups.world()
        members = to_spans(process_groups.members(group)) if call.needs_whole_group else ()
        members = members if call.peer is None else to_spans([call.peer])
        if call.endless:
            timeout = call.timeout and max(call.timeout, self._timeouts.strategy_timeout)
            blocked = call.op == calls.RANK_ZERO_FIRST
            return Wait(call.op, "", members, age, timeout, blocked=blocked, error_after=call.timeout)
        # Where the group is unknown no wait is cut short: it gets the longest timeout of any.
        keys = [key for key, each in live.items() if not call.group_is_known or each.group is group]
        known = [self._timeouts.of_group(key) for key in keys]
        name = keys[0] if call.group_is_known and len(keys) == 1 else group.group_name
        on_device = any(live[key].on_device for key in keys)
        if call.may_be_repeated or None in known:
            return Wait(call.op, name, members, age, None, on_device=on_device)
        timeout = max([call.timeout or 0.0, self._timeouts.unguarded(), *map(self._timeouts.unguarded, keys)])
        explicit = [each.own for each in known if each and each.explicit and call.group_is_known]
        error_after = call.timeout or min(explicit, default=None)
        return Wait(call.op, name, members, age, timeout, error_after=error_after, on_device=on_device)

    def _is_asleep(self, now: float) -> bool:
        then, used, asleep = self._cpu
        if now - then >= _CPU_WINDOW:
            asleep = time.process_time() - used < _ASLEEP * (now - then)
            self._cpu = (now, time.process_time(), asleep)
        return asleep


def _awaited(operations: Sequence[Operation], call: Call | None, live: Mapping[str, Backend]) -> Operation | None:
    """Choose, among operations in flight, the one that a thread in ``call`` is held up by."""
    on_device = [each for each in operations if live[each.key].on_device]
    on_host = [each for each in operations if not live[each.key].on_device]
    if call is not None and not call.is_recorded:
        on_host = []
    elif call is not None and call.group_is_known:
        on_host = [each for each in on_host if _is_group_of(call, live[each.key])]
    # A device runs its operations in order, and the other ranks' hosts may be waiting for theirs.
    if on_device and not (on_host and call is not None):
        return on_device[0]
    # A thread on gloo waits on the group that it used last, behind that group's oldest operation.
    return next(each for each in on_host if each.key == on_host[-1].key) if on_host else None


def _is_group_of(call: Call, backend: Backend) -> bool:
    return process_groups.is_world(backend.group) if call.group is None else backend.group is call.group


def _peer(name: str, members: Sequence[int]) -> Spans:
    """Return the other rank of a send or receive, which NCCL names ``send 0->1`` by places in the group."""
    other = name.replace("<-", "->").rpartition("->")[2]
    return to_spans([members[int(other)]]) if other.isdigit() and int(other) < len(members) else ()
