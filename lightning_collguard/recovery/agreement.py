"""Agreeing, through the store and with no collective, on the boundary at which all ranks save or stop.

A thread on each rank sleeps on the key of the next *round*. A rank that wants something sets that key. Each thread
then posts the number of the next boundary that its rank will reach, and holds the rank there until the round is
decided. The highest number wins, so no rank has passed it.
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

from lightning_collguard.compat import process_groups
from lightning_collguard.store.client import key
from lightning_collguard.timing import LOCAL_POLL, Intervals, RecoveryBudget
from lightning_collguard.utils.log import log_once
from lightning_collguard.utils.threads import run_in_background, run_with_timeout

_FOR_EVER = timedelta(days=20)
"""The store counts in milliseconds, in 31 bits."""
_ABANDONED = b"null"
_WARNING = "cannot reach the other ranks through the store, so Recovery cannot save by the clock, or stop in order"


class Cause(str, Enum):
    """Why a job stops. Of several, the first in this order counts."""

    SIGTERM = "SIGTERM"
    SIGUSR1 = "SIGUSR1"
    REQUEUE_SIGNAL = "SLURM's requeue signal"
    TIME_LIMIT = "SLURM's time limit"
    STOP_AFTER = "stop_after"


class Request(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one rank posts in a round, and also what the round decides."""

    boundary: int
    save: bool = False
    stop: Cause | None = None
    at_once: bool = False
    """The stop cannot wait for a boundary, so the state is to be rescued."""


def first_cause(causes: Sequence[Cause | None]) -> Cause | None:
    return next((cause for cause in Cause if cause in causes), None)


def combine(requests: Sequence[Request]) -> Request:
    """Return the decision that meets every request."""
    return Request(
        boundary=max(request.boundary for request in requests),
        save=any(request.save for request in requests),
        stop=first_cause([request.stop for request in requests]),
        at_once=any(request.at_once for request in requests),
    )


class Agreement:
    """One rank's part in the rounds.

    Args:
        run: The name of this attempt.
        size: The number of ranks.
        store: torch's own client of the job's store; ``None`` in a job of one rank, which decides by itself.
        on_decision: Called on a thread of its own with the number and the outcome of each round that is decided.
    """

    def __init__(
        self, run: str, size: int, store: dist.Store | None, on_decision: Callable[[int, Request], None]
    ) -> None:
        self.stop: Cause | None = None
        """Why this rank wants to stop. Any thread, or a signal handler, may set it, and then calls :meth:`ask`."""
        self.is_broken = False
        """The last round found a rank missing, or there will be no more rounds."""
        self._run = run
        self._size = size
        # Without its prefix, which a second client lacks in older torch. The attempt's name keeps the keys apart.
        self._store = None if store is None else process_groups.base_store(store)
        self._on_decision = on_decision
        self._timeout = RecoveryBudget().round + 4 * Intervals(size).heartbeat
        self._changed = threading.Condition()
        """Guards the fields below."""
        self._wants_save = self._wants_at_once = self._stop_is_agreed = self._is_posted = self._is_closed = False
        self._round = 0
        self._next_boundary = 0
        self._decided: dict[int, Request] = {}
        self._thread = threading.Thread(target=self._serve, name="collguard-agreement", daemon=True)
        if store is not None:
            self._thread.start()

    def ask(self, *, save: bool = False, at_once: bool = False) -> None:
        """Open a round for a save, or for :attr:`stop`. This does not block."""
        with self._changed:
            self._wants_save |= save
            self._wants_at_once |= at_once
            number = self._round
            if self._store is None and not self._is_closed:
                self._end_round(self._own_request())
        if (store := self._store) is not None and not self._is_closed:
            run_in_background(_WARNING, lambda: store.set(self._key(number, "open"), ""))

    def arrive(self, boundary: int) -> Request | None:
        """Return what all ranks do at ``boundary``, if anything. While a round is open, this waits for its end."""
        with self._changed:
            if self._is_posted or (self.stop is not None and not self._stop_is_agreed):
                self._wait_for_round()
            self._next_boundary = boundary + 1
            return self._decided.pop(boundary, None)

    def close(self) -> None:
        """End the rounds, on every rank: there can be no agreement without this one."""
        with self._changed:
            was_closed = self._is_closed
            self._give_up()
            number = self._round
        store, self._store = self._store, None  # a client keeps the server alive, if that is in this process
        if store is not None and not was_closed:
            names = [self._key("closed"), self._key(number, "open"), self._key(number + 1, "open")]
            run_with_timeout(_WARNING, lambda: _set_quietly(store, names), RecoveryBudget().closing)
        if self._thread.is_alive():  # a thread that returns from a store call as Python exits aborts the process
            self._thread.join(RecoveryBudget().closing)

    def _wait_for_round(self) -> None:
        number = self._round
        if not self._is_posted:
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
                if not self._has_wishes():
                    store.wait([self._key(self._round, "open")], _FOR_EVER)
                if store.check([self._key("closed")]):
                    break
                self._take_part(store)
        except Exception:
            pass  # the store has gone with its host, which the guard reports
        finally:
            with self._changed:
                self._give_up()

    def _has_wishes(self) -> bool:
        with self._changed:
            return self._wants_save or self._wants_at_once or (self.stop is not None and not self._stop_is_agreed)

    def _own_request(self) -> Request:
        return Request(self._next_boundary, self._wants_save, self.stop, self._wants_at_once)

    def _take_part(self, store: dist.Store) -> None:
        """Do one round. Whoever posts last decides it, unless a rank has already abandoned it for being too slow."""
        number, deadline = self._round, time.monotonic() + self._timeout
        with self._changed:
            self._is_posted = True
            own = self._own_request()
        result = self._key(number, "result")
        store.set(self._key(number, "open"), "")
        store.append(self._key(number, "requests"), msgspec.json.encode(own).decode() + "\n")  # type: ignore[attr-defined]
        if store.add(self._key(number, "count"), 1) == self._size:
            requests = msgspec.json.Decoder(Request).decode_lines(store.get(self._key(number, "requests")))
            store.compare_set(result, "", msgspec.json.encode(combine(requests)).decode())
        pause = LOCAL_POLL / 16
        while not store.check([result]):
            if time.monotonic() >= deadline or self._is_closed:
                store.compare_set(result, "", _ABANDONED.decode())
            time.sleep(pause)
            pause = min(2 * pause, Intervals(self._size).quick)
        decision = msgspec.json.decode(store.get(result), type=Request | None)
        with self._changed:
            self._end_round(decision)

    def _end_round(self, decision: Request | None) -> None:
        number = self._round
        self._round += 1
        self._is_posted = False
        self.is_broken = decision is None or self._is_closed
        if decision is None:  # a stop is asked for again at once, and a save when its time comes again
            self._wants_save = self._wants_at_once = False
        else:
            self._wants_save &= not decision.save
            self._wants_at_once &= not decision.at_once
            self._stop_is_agreed |= decision.stop is not None
            self.stop = first_cause([self.stop, decision.stop])
            if decision.save or decision.stop:
                self._decided[decision.boundary] = combine([decision, self._decided.get(decision.boundary, decision)])
            run_in_background("cannot act on the ranks' agreement", lambda: self._on_decision(number, decision))
        self._changed.notify_all()

    def _key(self, *parts: object) -> str:
        return key("recovery", self._run, *parts)


def _set_quietly(store: dist.Store, names: list[str]) -> None:
    with suppress(RuntimeError):  # the store has gone, so no thread waits on it any more
        for name in names:
            store.set(name, "")
