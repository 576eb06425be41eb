"""Writing to several loggers, and the Markdown of a verdict."""

import json
import threading
from pathlib import Path

import markdown

from lightning_collguard.report.loggers.entry import LogEntry
from lightning_collguard.report.loggers.verdicts import VerdictLog
from lightning_collguard.report.loggers.writer import MetricsWriter

INCIDENT = json.loads(
    (Path(__file__).parents[2] / "fixtures/golden/format-1/reports/incident-stalled.json").read_text()
)


class Recorder:
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        self.rows.append((step, metrics, threading.current_thread()))


class WandbLogger(Recorder):
    """Has the name of Lightning's, and nothing else of it."""


def test_other_loggers_get_one_row_a_step_on_the_calling_thread(tmp_path):
    loggers = [Recorder(), WandbLogger()]
    writer = MetricsWriter(loggers, str(tmp_path))
    writer.write(LogEntry(3, scalars={"a": 1.0}))
    writer.write(LogEntry(3, scalars={"b": 2.0}, texts={"text": "left out"}))
    assert not writer.takes_tables and not loggers[0].rows
    writer.deliver()
    assert loggers[0].rows == loggers[1].rows == [(3, {"a": 1.0, "b": 2.0}, threading.current_thread())]


def test_the_fix_is_a_paragraph_that_wraps_and_stays_text():
    entry = VerdictLog().add({**INCIDENT, "advice": "Call <b>it</b> on *all* ranks."}, "incident.json")
    page = markdown.markdown(entry.texts["incidents"])
    (fix,) = [line for line in page.splitlines() if "Fix:" in line]
    assert fix.startswith("<p>Fix: Call ") and "<b>" not in page and "<em>" not in page
    assert "rank 1" in page[page.index("<pre>") : page.index("</pre>")]


def test_the_table_of_verdicts_keeps_the_earlier_ones():
    log = VerdictLog()
    warning = log.add({**INCIDENT, "fatal": False}, None)
    fatal = log.add(INCIDENT, None)
    assert warning.fatal is None and INCIDENT["headline"] in fatal.fatal
    assert [row[3] for row in fatal.tables["incidents"].rows] == [False, True]
