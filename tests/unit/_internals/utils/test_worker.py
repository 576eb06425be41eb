"""Background work goes on where no thread can be started."""

import threading

from lightning_collguard._internals.utils import worker


def refuses(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")


def test_a_spare_thread_does_the_work(monkeypatch):
    monkeypatch.setattr(worker, "_SPARES", 1)
    spares = worker.SpareThreads()
    spares.start()
    monkeypatch.setattr(threading.Thread, "start", refuses)
    assert worker.Worker("test").submit(lambda: threading.current_thread().name).result(10) == "collguard-spare"
    spares.stop()
    assert isinstance(worker.Worker("test").submit(print).exception(10), RuntimeError)
