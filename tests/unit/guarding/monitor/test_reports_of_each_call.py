"""Each Trainer call's reports describe that call, whichever heartbeats the leader reads around its end."""

import json
from pathlib import Path

import pytest

from lightning_collguard._internals.protocol.messages import Heartbeat, RankView
from lightning_collguard.diagnosis.case import JobView
from lightning_collguard.diagnosis.limits import Policy
from lightning_collguard.guarding.leader.reporter import Reporter
from lightning_collguard.guarding.probes.time_ledger import TimeLedger
from lightning_collguard.options import Options
from lightning_collguard.report.paths import ReportPaths


@pytest.fixture
def reporter(tmp_path, monkeypatch):
    """A reporter that has read the end of a fit of 30 steps, whose reports go to ``first``."""
    monkeypatch.chdir(tmp_path)
    options = Options(report_dir="first")
    made = Reporter(options, ReportPaths.find(options, []), dict)
    read(made, run=1, steps=[30, 30])
    yield made
    made.close()


def read(reporter, run, steps):
    ranks = [RankView(Heartbeat(rank, run=run, step=count, steps=count)) for rank, count in enumerate(steps)]
    reporter.display(JobView(ranks, [], Policy(reporter.options)), quiet=True)


def begin_call(reporter, folder):
    options = Options(report_dir=folder)
    paths = ReportPaths.find(options, [])
    reporter.begin_attempt(TimeLedger(), paths)
    reporter.move_to(options, paths)


def stragglers(folder):
    return json.loads(Path(folder, "stragglers.json").read_text())


def test_heartbeats_of_the_last_call_do_not_start_a_window_of_step_times(reporter):
    reporter.close()
    begin_call(reporter, "second")
    read(reporter, run=1, steps=[30, 30])
    assert reporter.stragglers.step_times_until == 0
    read(reporter, run=2, steps=[12, 12])
    assert reporter.stragglers.step_times_until == 12


def test_a_call_that_begins_while_the_last_one_closes_does_not_take_its_reports(reporter):
    reporter.begin_closing()
    begin_call(reporter, "second")
    read(reporter, run=2, steps=[7, 7])
    reporter.close()
    read(reporter, run=2, steps=[50, 50])
    reporter.close()
    assert [stragglers(folder)["step"] for folder in ("first", "second")] == [30, 50]


def test_a_call_without_steps_leaves_the_report_even_if_a_rank_still_counts_earlier_ones(reporter):
    reporter.close()
    of_the_fit = stragglers("first")
    begin_call(reporter, "first")
    read(reporter, run=2, steps=[0, 30])
    reporter.close()
    assert stragglers("first") == of_the_fit
