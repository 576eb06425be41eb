"""Getting the stack of a loader worker. Each has a sleeping thread that answers through shared memory."""

from __future__ import annotations

import json
import multiprocessing
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from lightning_collguard.compat import calls, dataloader
from lightning_collguard.probes import stacks
from lightning_collguard.utils.log import warn_on_error

_SLOT = 2048
"""The bytes of shared memory for each worker's answer."""
_POLL = 0.2


class WorkerStackProbe:
    """A ``worker_init_fn`` that starts the answering thread in each worker, and then runs the user's ``init``."""

    def __init__(self, init: Callable[[int], None] | None, workers: int) -> None:
        self._init = init
        self._asked = multiprocessing.RawArray("b", workers)
        self._answers = multiprocessing.RawArray("c", workers * _SLOT)

    def __call__(self, worker: int) -> None:
        with suppress(RuntimeError):  # no more threads to be had
            arguments = (worker, threading.get_ident())
            threading.Thread(target=self._answer, args=arguments, name="collguard-worker", daemon=True).start()
        if self._init is not None:
            self._init(worker)

    def ask(self, worker: int) -> tuple[str, ...]:
        """Return the user's frames in that worker; none if it holds its GIL. Call this in the rank's process."""
        self._asked[worker] = 1
        deadline = time.monotonic() + 3 * _POLL
        while self._asked[worker] and time.monotonic() < deadline:
            time.sleep(0.01)
        answer = bytes(self._answers[worker * _SLOT : (worker + 1) * _SLOT])
        return () if self._asked[worker] else tuple(json.loads(answer))

    def _answer(self, worker: int, thread: int) -> None:
        while True:
            time.sleep(_POLL)
            if self._asked[worker]:
                # A forked worker's stack goes on into the parent's, at the point where it forked.
                stack = stacks.walk(calls.innermost_frame(thread))
                inside = stack[: next((i for i, frame in enumerate(stack) if frame[2] == "_worker_loop"), len(stack))]
                answer = json.dumps(stacks.user_frames(inside) or [stacks.show(frame) for frame in inside[:1]]).encode()
                self._answers[worker * _SLOT : (worker + 1) * _SLOT] = (
                    answer if len(answer) <= _SLOT else b"[]"
                ).ljust(_SLOT)
                self._asked[worker] = 0


def with_probe(init: dataloader.WorkerInit, workers: int) -> dataloader.WorkerInit:
    """Return the ``worker_init_fn`` to use in place of the user's ``init``."""
    with warn_on_error("cannot see inside loader workers"):
        if workers and not isinstance(init, WorkerStackProbe):
            return WorkerStackProbe(init, workers)
    return init


def awaited_stack(iterator: object) -> tuple[int | None, tuple[str, ...]]:
    """Return the worker that the loader ``iterator`` waits for, and that worker's frames."""
    init = dataloader.worker_init_of(iterator) if iterator is not None else None
    worker = dataloader.awaited_worker(iterator)
    return (worker, init.ask(worker)) if isinstance(init, WorkerStackProbe) and worker is not None else (None, ())
