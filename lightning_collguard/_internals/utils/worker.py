"""Runs jobs that may block one after another on a thread of their own."""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_SPARES = 7 if sys.version_info[:2] == (3, 12) else 0
_spare_jobs: queue.SimpleQueue[Callable[[], None] | None] | None = None


class SpareThreads:
    """Keeps idle threads for when none can be started. Python 3.12 refuses new ones while a process exits."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def start(self) -> None:
        global _spare_jobs
        for _ in range(_SPARES):
            threading.Thread(target=self._serve, name="collguard-spare", daemon=True).start()
            _spare_jobs = self._jobs

    def stop(self) -> None:
        global _spare_jobs
        if _spare_jobs is self._jobs:
            _spare_jobs = None
            for _ in range(_SPARES):
                self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()


class Worker:
    """Runs jobs in order on a daemon thread, which exists only while there are jobs. Any thread may submit one.

    A ``ThreadPoolExecutor`` would not do: Python joins its threads at exit, so a job that is stuck on a dead disk or a
    full pipe would hang the process.
    """

    cpu_seconds = 0.0
    """The processor time that the finished jobs of all workers have used."""

    def __init__(self, name: str, *, max_queued: int = 256) -> None:
        self._name = f"collguard-{name}"
        self._max_queued = max_queued
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.RLock()  # a signal handler may submit while its thread is already in submit()
        self._thread: threading.Thread | None = None
        self._job_started_at = 0.0

    @property
    def busy(self) -> bool:
        """Whether a job is running or queued."""
        return self._thread is not None

    @property
    def current_job_seconds(self) -> float:
        """How long the running job has taken so far; 0 if there is none."""
        return time.monotonic() - self._job_started_at if self.busy else 0.0

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is one of this worker's jobs."""
        return threading.current_thread() is self._thread

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queue ``job`` and return at once.

        The future is cancelled if the queue is full, and holds a ``RuntimeError`` if no thread can be started.
        """
        future: Future[T] = Future()
        with self._lock:
            if len(self._jobs) >= self._max_queued:
                future.cancel()
                future.set_running_or_notify_cancel()
                return future
            self._jobs.append((job, future))
            if self._thread is None:
                self._job_started_at = time.monotonic()
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                try:
                    self._thread.start()
                except RuntimeError as error:
                    if (spare := _spare_jobs) is not None:
                        spare.put(self._run)
                    else:
                        self._thread = None
                        self._jobs.clear()
                        future.set_exception(error)
        return future

    def _run(self) -> None:
        self._thread = threading.current_thread()
        while True:
            with self._lock:
                if not self._jobs:
                    self._thread = None
                    return
                job, future = self._jobs.popleft()
                self._job_started_at = time.monotonic()
            used = time.thread_time()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            Worker.cpu_seconds += time.thread_time() - used
