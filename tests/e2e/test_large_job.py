"""The pace of beats and readings."""

import threading
from pathlib import Path

import pytest

from harness import program
from harness.jobs import until
from lightning_collguard.probes import backward_gate
from lightning_collguard.timing import CpuBudget, Intervals


@pytest.mark.parametrize("world", [2, 64, 1024, 10_000, 100_000])
def test_a_calm_rank_is_never_silent_and_a_lost_one_is_before_its_peers_error_is_judged(world):
    pace = Intervals(world)
    assert pace.quick <= pace.interval < pace.calm < pace.stale - 1 < pace.grace - pace.interval - 1


def test_a_dear_reading_is_put_off_unless_there_is_an_alarm():
    budget = CpuBudget(10_000)
    budget.spend(0.0, 0.5)
    assert not budget.allows(100.0, CpuBudget.ROUTINE) and budget.allows(500.0, CpuBudget.ROUTINE)
    assert budget.allows(1.0, CpuBudget.ALARM)


def test_a_beat_waits_for_the_next_backward_pass_but_not_for_ever_and_not_with_news(monkeypatch):
    backward, news = backward_gate.BackwardGate(), threading.Event()
    backward.wait(news)
    backward.begin()
    monkeypatch.setattr(backward_gate, "_PATIENCE", 1000)
    heartbeat = threading.Thread(target=backward.wait, args=[news], daemon=True)
    heartbeat.start()
    heartbeat.join(0.2)
    assert heartbeat.is_alive()
    until(lambda: backward.begin() or not heartbeat.is_alive(), 60)
    news.set()
    backward.wait(news)


@pytest.mark.parametrize("kind", ["diverged", "raised", "dead"])
def test_the_judge_names_one_of_300_simulated_ranks_over_a_real_store(kind):
    benchmarks = Path(__file__).parents[1] / "benchmarks"
    source = f"import sys; sys.path.insert(0, {str(benchmarks)!r}); import scale; scale.verdict(300, {kind!r})"
    job = program("-c", source).wait()
    assert job.codes == [0] and "rank 42 " in job.output and len(job.output.splitlines()) < 20, job.output
