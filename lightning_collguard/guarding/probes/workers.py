"""Gets the stack of a loader's worker. Each worker has a sleeping thread that answers through shared memory."""

from __future__ import annotations

import json
import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_collguard._internals.compat import calls, dataloader
from lightning_collguard._internals.utils.log import warn_on_error
from lightning_collguard._internals.utils.shared_slots import WorkerSlots
from lightning_collguard.guarding.probes import stacks

_ANSWER_BYTES = 2048
_POLL = 0.2


class WorkerStackProbe:
    """Starts the answering thread in each of a loader's workers. It is a ``dataloader.WorkerHook``."""

    runs_in_threads = True

    def __init__(self, workers: int) -> None:
        self._asked = multiprocessing.RawArray("b", workers)
        self._answers = WorkerSlots(workers, _ANSWER_BYTES)

    @contextmanager
    def starting(self, worker: int) -> Iterator[None]:
        with suppress(RuntimeError):  # no more threads to be had
            arguments = (worker, threading.get_ident())
            threading.Thread(target=self._answer, args=arguments, name="collguard-worker", daemon=True).start()
        yield

    def ask(self, worker: int) -> tuple[str, ...]:
        """Return the user's frames in that worker; none if it holds its GIL. Call this in the rank's process."""
        self._asked[worker] = 1
        deadline = time.monotonic() + 3 * _POLL
        while self._asked[worker] and time.monotonic() < deadline:
            time.sleep(0.01)
        return () if self._asked[worker] else tuple(json.loads(self._answers.read(worker) or "[]"))

    def _answer(self, worker: int, thread: int) -> None:
        while True:
            time.sleep(_POLL)
            if self._asked[worker]:
                # A forked worker's stack goes on into the parent's, at the point where it forked.
                stack = stacks.walk(calls.innermost_frame(thread))
                inside = stack[: next((i for i, frame in enumerate(stack) if frame[2] == "_worker_loop"), len(stack))]
                frames = stacks.user_frames(inside) or [stacks.show(frame) for frame in inside[:1]]
                self._answers.write(worker, json.dumps(frames).encode())
                self._asked[worker] = 0


def with_probe(init: dataloader.WorkerInit, workers: int) -> dataloader.WorkerInit:
    """Return the ``worker_init_fn`` to use in place of the user's ``init``."""
    with warn_on_error("cannot see inside loader workers"):
        if workers and _probe_in(init) is None:
            return dataloader.InitWithHooks(init, WorkerStackProbe(workers))
    return init


def awaited_stack(iterator: object) -> tuple[int | None, tuple[str, ...]]:
    """Return the worker that the loader ``iterator`` waits for, and that worker's frames."""
    probe = None if iterator is None else _probe_in(dataloader.worker_init_of(iterator))
    worker = dataloader.awaited_worker(iterator)
    return (None, ()) if probe is None or worker is None else (worker, probe.ask(worker))


def _probe_in(init: object) -> WorkerStackProbe | None:
    return next((hook for hook in dataloader.hooks_in(init) if isinstance(hook, WorkerStackProbe)), None)
