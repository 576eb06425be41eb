"""The guard's messages can be routed, and cannot be blocked or hidden by accident."""

import logging
import threading

from harness.jobs import until
from lightning_collguard._internals.utils.log import log, logger


class Collects(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []
        self.unblocked = threading.Event()

    def emit(self, record):
        self.unblocked.wait()
        self.records.append((record.levelname, record.getMessage()))


def test_a_users_handler_gets_every_message_and_cannot_block_the_sender():
    handler = Collects()
    logger.addHandler(handler)
    try:
        log("100% done")
        log("warning: it is slow")
        assert handler.records == []
        handler.unblocked.set()
        until(lambda: len(handler.records) == 2, 10)
    finally:
        handler.unblocked.set()
        logger.removeHandler(handler)
    assert handler.records == [("INFO", "collguard: 100% done"), ("WARNING", "collguard: warning: it is slow")]


def test_a_library_that_disables_existing_loggers_hides_nothing(capfd, monkeypatch):
    monkeypatch.setattr(logger, "disabled", True)
    log("still here")
    until(lambda: "collguard: still here" in capfd.readouterr().err, 10)
