"""Sets torch's timeout on every process group: long while ranks may be far apart, tight in steady steps."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from lightning_collguard._internals.compat import backends, process_groups
from lightning_collguard._internals.compat.backends import Backend
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard.diagnosis.limits import Limit, Policy

_WARNING = "cannot change process-group timeouts, so a slow rank will time out as it would unguarded"
_TORCH_DEFAULT = 1800.0
_SAME = 0.01
"""torch rounds timeouts to milliseconds."""
_LOCK_TIMEOUT = 0.1


@dataclass
class GroupTimeout:
    """Holds what the guard knows of the timeout of one backend of one group."""

    own: float
    """The user's value."""
    explicit: bool
    """The user chose it for this subgroup, and may be counting on it."""
    applied: float
    """The value in force."""
    limit: Limit | None = None
    """The guard's value and its reason; ``None`` while the user's applies."""
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=16))
    """The last values of its own that the guard has set."""


class Timeouts:
    """Extends, tightens and restores the timeouts. Any thread may call any method.

    An extended timeout is safe only while something will end a hang in its place. So the guard's values apply only
    inside :meth:`watched`, which the watchdog's thread holds open, and only on backends whose waits can be seen.

    Args:
        list_backends: Returns the live backends by key.
    """

    def __init__(self, list_backends: Callable[[], Mapping[str, Backend]] = backends.live) -> None:
        self.strategy_timeout = 0.0
        self.left_alone: set[str] = set()
        """One sentence for each reason why some group's timeout is not extended."""
        self.tight = False
        """The timeouts are those of steady steps."""
        self._list_backends = list_backends
        self._lock = threading.RLock()
        self._policy: Policy | None = None
        self._watched = False
        self._waits_are_seen = True
        self._explicit_on_host = True
        """Explicit timeouts are extended on backends whose operations block the thread."""
        self._explicit_on_device = True
        """Explicit timeouts are extended on backends whose operations queue on a device.

        Those stay extended until the device has caught up.
        """
        self._groups: dict[str, GroupTimeout] = {}
        self._asked_for: dict[str, float] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Allow the guard's values for the length of the block, and then restore the user's."""
        self._watched = True
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        """Restore the user's values for good, whatever policy is given later."""
        self._watched = False
        self.apply()

    def follow(self, policy: Policy | None) -> None:
        """Set the timeouts by ``policy``, or with ``None`` restore the user's values."""
        with self._lock:
            self._policy = policy
            self.apply()

    def revise(self, policy: Policy, *, waits_are_seen: bool, is_steady: Callable[[], bool], force: bool) -> None:
        """Bring the timeouts up to date. This is the watchdog's call, so it gives up if another thread is in here.

        Args:
            policy: The options, and the history that the leader has sent.
            waits_are_seen: The sampling thread is working. Otherwise the user's values apply.
            is_steady: Says whether the timeouts may be tightened.
            force: Look at the groups even if nothing has changed, to notice a value that the user has set.
        """
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT):
            return
        try:
            # is_steady() is read under the lock. Otherwise the training thread could call extend() between that
            # reading and the change below, and the timeouts would be tightened just as a save begins.
            wanted = (policy if self._policy else None, waits_are_seen, self._policy is not None and is_steady())
            if force or wanted != (self._policy, self._waits_are_seen, self.tight):
                self._policy, self._waits_are_seen, self.tight = wanted
                if self.tight:
                    self._explicit_on_host = self._explicit_on_device = False
                self.apply()
        finally:
            self._lock.release()

    def extend(self, *, explicit: bool = False) -> None:
        """Extend the timeouts to ``max_wait``. With ``explicit``, also those that were given to ``new_group``."""
        with self._lock:
            if self.tight or (explicit and not self._explicit_on_host):
                self.tight = False
                if explicit:
                    self._explicit_on_host = self._explicit_on_device = True
                self.apply()

    def restore_explicit(self) -> None:
        """Give back the timeouts that were given to ``new_group``, once this rank is in steady steps again."""
        with self._lock:
            self._explicit_on_host = False
            if any(group.explicit for group in self._groups.values()):
                self.apply()

    def connect_timeout(self, group: str, backend: str, seconds: float) -> float:
        """Return the timeout to make a group with: for one with torch's default, at least the strategy's."""
        if seconds >= self.strategy_timeout or not backends.can_be_default(backend, seconds) or not self._in_force:
            return seconds
        self._asked_for[group] = seconds
        return self.strategy_timeout

    def of_group(self, key: str) -> GroupTimeout | None:
        """Return what is known of the backend with this key, or ``None`` if its timeout cannot be read."""
        return self._groups.get(key)

    def unguarded(self, key: str = "") -> float:
        """Return the timeout that a wait on this backend would have had, and at least the strategy's."""
        group = self._groups.get(key)
        return max(self.strategy_timeout, group.own if group else 0.0) or _TORCH_DEFAULT

    def describe(self) -> dict[str, str]:
        """Return each group's timeout and its reason, for ``status.json``."""
        return {key: str(group.limit or "the user's value") for key, group in self._groups.items()}

    def apply(self) -> None:
        """Set every group's timeout to what it should be now."""
        with self._lock, warn_on_error(_WARNING):
            live = self._list_backends()
            self._groups = {key: group for key, backend in live.items() if (group := self._read(backend))}
            for key, backend in live.items():
                self._asked_for.pop(backend.group.group_name, None)
                if cause := backend.why_not_extended():
                    self.left_alone.add(cause)
                if group := self._groups.get(key):
                    self._write(backend, group, None if cause else self._limit(backend, group))

    @property
    def _in_force(self) -> bool:
        return self._policy is not None and self._watched and self._waits_are_seen

    def _read(self, backend: Backend) -> GroupTimeout | None:
        current, known = backend.get_timeout(), self._groups.get(backend.key)
        if current is None or (known and abs(current - known.applied) < _SAME):
            return known
        # The group is new, or the user has set a value since.
        own = current if known else self._asked_for.get(backend.group.group_name, current)
        explicit = own not in backend.default_timeouts and not process_groups.is_world(backend.group)
        return GroupTimeout(own, explicit, current)

    def _limit(self, backend: Backend, group: GroupTimeout) -> Limit | None:
        if self._policy is None or not self._in_force:
            return None
        unguarded = self.unguarded(backend.key)
        if not group.explicit:
            return self._policy.steady(unguarded) if self.tight else self._policy.extended(unguarded)
        if self._explicit_on_device if backend.on_device else self._explicit_on_host:
            return self._policy.extended(unguarded)
        return self._policy.steady_explicit(group.own) if self.tight else None

    @staticmethod
    def _write(backend: Backend, group: GroupTimeout, limit: Limit | None) -> None:
        wanted = limit.seconds if limit and limit.seconds else group.own
        group.limit = limit
        if abs(wanted - group.applied) >= _SAME:
            backend.set_timeout(wanted)
            group.applied = wanted
            if limit is not None:
                group.recent.append(wanted)
