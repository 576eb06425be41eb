"""torch's timeouts on every process group: open while ranks may be far apart, a close backstop in steady steps."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_collguard.compat import flight_recorder, process_groups
from lightning_collguard.diagnosis.limits import Limit, Policy
from lightning_collguard.utils.log import warn_on_error

_LOSS = "cannot change process-group timeouts, so a slow rank will time out as it would unguarded"


class Timeouts:
    """Any thread may call any method."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._policy: Policy | None = None
        """``None``: the user's values apply."""
        self._closed = False
        self.floor = 0.0
        """The strategy's timeout."""
        self._own: dict[tuple[str, int], float] = {}
        """The user's value for each backend of each group."""
        self._applied: dict[tuple[str, int], float] = {}
        self._asked_for: dict[str, float] = {}
        self._given: dict[str, deque[float]] = {}
        """The last values of its own that the guard has set on each group."""
        self._recorded: bool | None = None

    def manage(self, policy: Policy | None) -> None:
        """Follow ``policy``, or give the user's values back."""
        with self._lock:
            self._policy = policy
            self.apply()

    def revise(self, policy: Policy, steady: Callable[[], bool]) -> None:
        with self._lock:  # settled() is read in here so that a closing cannot overtake the open() that ends it
            if self._policy is not None:
                self._policy, self._closed = policy, steady()
                self.apply()

    def restore_explicit(self) -> None:
        pass

    def extend(self, *, explicit: bool = False) -> None:
        with self._lock:
            if self._closed:
                self._closed = False
                self.apply()

    def asked_for(self, group: str, seconds: float) -> None:
        """Note the timeout of a group that is about to be made with a longer one."""
        self._asked_for[group] = seconds

    def unguarded(self, group: str) -> float:
        """The timeout that a wait on ``group`` would have had, and at least the strategy's."""
        return max([self.floor, *(own for (name, _), own in self._own.items() if name == group)]) or 1800.0

    def of_operation(self, entry: flight_recorder.Entry) -> float | None:
        """When torch gives up on it. For gloo, some releases record the group's first timeout, whatever came since."""
        given = [*self._given.get(entry.group, ())]
        credible = entry.backend == "nccl" or not given or any(abs((entry.timeout or 0) - s) < 0.01 for s in given)
        return entry.timeout if credible else None

    def describe(self) -> dict[str, str]:
        return {name: str(self._limit(name) or "the user's value") for name, _ in self._own}

    def apply(self) -> None:
        with self._lock, warn_on_error(_LOSS):
            own, applied = {}, {}
            for name, group in process_groups.live_groups().items():
                for index, backend in enumerate(process_groups.backends(group)):
                    key, current = (name, index), process_groups.get_timeout(backend)
                    if key not in self._applied:
                        own[key] = self._asked_for.get(name, current)
                    else:  # a value that is not ours is one that the user has set since
                        own[key] = self._own[key] if abs(current - self._applied[key]) < 0.01 else current
                    applied[key] = (backend, current)
            self._own = own
            self._given = {name: given for name, given in self._given.items() if (name, 0) in own}
            self._applied = {key: current for key, (_, current) in applied.items()}
            for key, (backend, current) in applied.items():
                self._asked_for.pop(key[0], None)
                limit = self._limit(key[0]) if self._can_watch(backend) else None
                wanted = limit.seconds if limit and limit.seconds else own[key]
                if abs(wanted - current) >= 0.01:
                    process_groups.set_timeout(backend, wanted)
                    self._applied[key] = wanted
                    if limit is not None:
                        self._given.setdefault(key[0], deque(maxlen=16)).append(wanted)

    def _limit(self, group: str) -> Limit | None:
        if self._policy is None:
            return None
        return (self._policy.steady if self._closed else self._policy.opened)(self.unguarded(group))

    def _can_watch(self, backend: Any) -> bool:
        """An opened timeout needs a guard that can see the wait. On NCCL only the flight recorder shows it."""
        if not process_groups.is_nccl(backend):
            return process_groups.gloo_takes_timeouts()
        if self._recorded is None:
            self._recorded = flight_recorder.available("nccl")
        return self._recorded
