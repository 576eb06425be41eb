"""A rank's state, and the moves between states that are legal."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from lightning_collguard._internals.protocol.messages import ErrorFate, Failure, RankState

_ENDS = frozenset({RankState.EXITED, RankState.RAISED, RankState.FAILED, RankState.INTERRUPTED})
_AFTER_A_CATCH = frozenset({RankState.RUNNING, RankState.LEFT})

LEGAL_MOVES: dict[RankState, frozenset[RankState]] = {
    RankState.RUNNING: _ENDS | {RankState.LEFT},
    RankState.LEFT: _ENDS | {RankState.RUNNING},
    # What follows from an error, such as a second error or the launcher's SIGTERM, must not hide it.
    RankState.RAISED: _AFTER_A_CATCH,
    RankState.FAILED: _AFTER_A_CATCH,
    RankState.INTERRUPTED: _AFTER_A_CATCH,
    RankState.EXITED: frozenset(),
}
"""The states that may follow each state. Nothing follows an error that was not caught."""


@dataclass(frozen=True)
class Status:
    """A state, with the error that led to it."""

    state: RankState = RankState.RUNNING
    failure: Failure | None = None
    printed: bool = True
    """Python has printed the error's traceback."""

    @property
    def uncaught(self) -> bool:
        return self.failure is not None and self.failure.fate is ErrorFate.UNCAUGHT


class StateMachine:
    """Holds a rank's :class:`Status`. Any thread may move it."""

    def __init__(self) -> None:
        self.status = Status()
        self._lock = threading.RLock()

    @property
    def state(self) -> RankState:
        return self.status.state

    def move(self, to: Status, *, only_from: Status | None = None) -> bool:
        """Change the status if that is legal, and return whether it was. Staying in a state is legal.

        Args:
            to: The new status.
            only_from: Move only if no other thread has since this status was read.
        """
        with self._lock:
            old = self.status
            if only_from is not None and old is not only_from:
                return False
            if to.state is not old.state and (old.uncaught or to.state not in LEGAL_MOVES[old.state]):
                return False
            self.status = to
            return True
