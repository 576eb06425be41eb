"""Agrees, through the store and with no collective, on the step at which all ranks take a snapshot, save or stop.

A thread on each rank sleeps on the key of the next *round*. A rank that wants something sets that key. Each thread
then votes for the first step whose safe point its rank has yet to pass, and holds the rank there until the round is
decided. The highest step wins, so no rank has passed it.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum

import msgspec
import torch.distributed as dist

from lightning_collguard._internals.compat import process_groups
from lightning_collguard._internals.utils.log import log_once
from lightning_collguard._internals.utils.threads import run_in_background, run_with_timeout
from lightning_collguard.recovery.votes import Votes
from lightning_collguard.timing import Intervals, RecoveryBudget

_FOR_EVER = timedelta(days=20)
"""The store counts in milliseconds, in 31 bits."""
_WARNING = "cannot reach the other ranks through the store, so Recovery cannot save by the clock, or stop in order"


class StopCause(str, Enum):
    """Why a job stops. Of several, the first in this order counts."""

    SIGTERM = "SIGTERM"
    SIGUSR1 = "SIGUSR1"
    REQUEUE_SIGNAL = "SLURM's requeue signal"
    TIME_LIMIT = "SLURM's time limit"
    STOP_AFTER = "stop_after"


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds what one rank asks for in a round, and also what the round decides."""

    step: int = 0
    snapshot: bool = False
    save: bool = False
    stop: StopCause | None = None
    at_once: bool = False
    """The stop cannot wait for a safe point, so the latest snapshot is to be written."""


def first_cause(causes: Sequence[StopCause | None]) -> StopCause | None:
    return next((cause for cause in StopCause if cause in causes), None)


def combine(requests: Sequence[Request]) -> Request:
    """Return the decision that meets every request."""
    return Request(
        step=max(request.step for request in requests),
        snapshot=any(request.snapshot for request in requests),
        save=any(request.save for request in requests),
        stop=first_cause([request.stop for request in requests]),
        at_once=any(request.at_once for request in requests),
    )


class Agreement:
    """Takes part in the rounds for one rank.

    Args:
        attempt: The name of this attempt.
        size: The number of ranks.
        store: torch's own client of the job's store; ``None`` in a job of one rank, which decides by itself.
        on_stop: Called on a thread of its own with each decision to stop.
    """

    def __init__(self, attempt: str, size: int, store: dist.Store | None, on_stop: Callable[[Request], None]) -> None:
        self.stop: StopCause | None = None
        """Why this rank wants to stop. Any thread, or a signal handler, may set it, and then calls :meth:`ask`."""
        self.is_broken = False
        """The last round found a rank missing, or there will be no more rounds."""
        self.has_lost_store = False
        self._attempt, self._size = attempt, size
        self._votes = Votes(f"{attempt}/rounds", size)
        # Without its prefix, which a second client lacks in older torch. The attempt's name keeps the keys apart.
        self._store = None if store is None else process_groups.base_store(store)
        self._on_stop = on_stop
        self._timeout = RecoveryBudget().round + 4 * Intervals(size).heartbeat
        self._changed = threading.Condition()
        """This lock guards the fields below."""
        self._wishes = Request()
        """What has been asked for since this rank last voted."""
        self._stop_is_agreed = self._has_voted = self._is_closed = False
        self._round = self._next_step = 0
        self._decided: list[Request] = []
        self._thread = threading.Thread(target=self._serve, name="collguard-agreement", daemon=True)
        if store is not None:
            self._thread.start()

    def ask(self, *, snapshot: bool = False, save: bool = False, at_once: bool = False) -> None:
        """Open a round for a snapshot or a save, or for :attr:`stop`. This does not block."""
        with self._changed:
            self._wishes = combine([self._wishes, Request(0, snapshot, save, None, at_once)])
            number = self._round
            if self._store is None and not self._is_closed:
                self._end_round(self._take_wishes())
        if (store := self._store) is not None and not self._is_closed:
            run_in_background(_WARNING, lambda: _set_quietly(store, [self._votes.key(number, "open")]))

    def arrive(self, step: int) -> Request | None:
        """Return what all ranks do at this safe point, if anything. While a round is open, this waits for its end."""
        with self._changed:
            if self._has_voted or (self.stop is not None and not self._stop_is_agreed):
                self._wait_for_round()
            self._next_step = step + 1
            if not self._decided or not (due := [each for each in self._decided if each.step <= step]):
                return None
            self._decided = [each for each in self._decided if each.step > step]
            return combine(due)

    def find_stop(self) -> StopCause | None:
        """Return why any rank wants to stop. If this rank knows of no cause, it waits for a round."""
        with self._changed:
            for _ in range(1 + self._has_voted):  # in a round that is under way, a rank may have voted long ago
                if self.stop is None:
                    self._wait_for_round()
            return self.stop

    def wait_until_all_can_exit(self) -> None:
        """Wait a few seconds at most for every rank to call this. One that left sooner would break a collective."""
        if (store := self._store) is None or self.is_broken:
            return
        votes, deadline = Votes(f"{self._attempt}/exit", self._size), time.monotonic() + 2 * self._timeout

        def vote() -> None:
            with suppress(RuntimeError):  # the store has gone with its host
                votes.decide(store, "ready", Request(), combine, lambda: time.monotonic() >= deadline)

        run_with_timeout(_WARNING, vote, 3 * self._timeout)

    def close(self) -> None:
        """End the rounds, on every rank: there can be no agreement without this one."""
        with self._changed:
            was_closed = self._is_closed
            self._give_up()
            number = self._round
        store, self._store = self._store, None  # a client keeps the server alive, if that is in this process
        if store is not None and not was_closed:
            names = [self._votes.key(*parts) for parts in (["closed"], [number, "open"], [number + 1, "open"])]
            run_with_timeout(_WARNING, lambda: _set_quietly(store, names), RecoveryBudget().closing)
        if self._thread.is_alive():  # a thread that returns from a store call as Python exits aborts the process
            self._thread.join(RecoveryBudget().closing)

    def _wait_for_round(self) -> None:
        number = self._round
        if not self._has_voted:
            self.ask()
        if not self._changed.wait_for(lambda: self._is_closed or self._round != number, 2 * self._timeout):
            log_once(_WARNING, f"warning: {_WARNING}.")
            self._give_up()

    def _give_up(self) -> None:
        self._is_closed = self.is_broken = True
        self._changed.notify_all()

    def _serve(self) -> None:
        try:
            assert self._store is not None
            store = process_groups.second_client(self._store)
            while not self._is_closed:
                if self._wishes == Request() and (self.stop is None or self._stop_is_agreed):
                    store.wait([self._votes.key(self._round, "open")], _FOR_EVER)
                if store.check([self._votes.key("closed")]):
                    break
                self._take_part(store)
        except Exception:
            self.has_lost_store = True  # it has gone with its host, which the guard reports
        finally:
            with self._changed:
                self._give_up()

    def _take_wishes(self) -> Request:
        wishes, self._wishes = self._wishes, Request()
        return combine([wishes, Request(self._next_step, stop=self.stop)])

    def _take_part(self, store: dist.Store) -> None:
        """Do one round. If it is abandoned, a stop is asked for again at once, and the rest when its time comes."""
        number, deadline = self._round, time.monotonic() + self._timeout
        with self._changed:
            self._has_voted = True
            own = self._take_wishes()
        store.set(self._votes.key(number, "open"), "")
        decision = self._votes.decide(
            store, str(number), own, combine, lambda: time.monotonic() >= deadline or self._is_closed
        )
        with self._changed:
            self._end_round(decision)
        if decision is not None and number:
            store.delete_key(self._votes.key(number - 1, "open"))

    def _end_round(self, decision: Request | None) -> None:
        self._round += 1
        self._has_voted = False
        self.is_broken = decision is None or self._is_closed
        if decision is not None:
            self._stop_is_agreed |= decision.stop is not None
            self.stop = first_cause([self.stop, decision.stop])
            self._decided.append(decision)
            if decision.stop:
                run_in_background("cannot act on the ranks' agreement", lambda: self._on_stop(decision))
        self._changed.notify_all()


def _set_quietly(store: dist.Store, names: list[str]) -> None:
    with suppress(RuntimeError):  # the store has gone, so no thread waits on it any more
        for name in names:
            store.set(name, "")
