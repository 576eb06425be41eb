"""Slow but healthy: each job outlasts its timeout guarded, dies of it unguarded, and trains the same weights."""

import time

import pytest

from harness import run, start, train
from harness.abilities import GLOO_TIMEOUTS, needs_gloo_timeouts
from harness.slow_jobs import CASES, DELAY, STEADY, TIMEOUT, SlowDisk, evaluate_on_rank_0, forwarded, one_slow_stream
from lightning_collguard import phase
from lightning_collguard.diagnosis import errors


@needs_gloo_timeouts
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(4)
def test_survives_guarded_and_dies_unguarded(case):
    api, settings = CASES[case]
    settings = {"api": api, "timeout": TIMEOUT, **settings}
    reference = run(train, **{**settings, "timeout": 60, "pause": 0}, guarded=False, delay=0).finished()
    guarded = start(train, **settings, delay=DELAY)
    unguarded = start(train, **settings, guarded=False, delay=DELAY)
    guarded.wait().finished(quiet=True)
    assert any(unguarded.wait().codes) and errors.is_timeout(unguarded.output)
    assert guarded.result() == reference.result()


@needs_gloo_timeouts
def test_a_trainer_reads_its_checkpoint_slowly():
    first = run(train, api="trainer", guarded=False, end=save_at_end).finished()
    settings = {"api": "trainer", "timeout": TIMEOUT, "epochs": 2, "checkpoint": str(first.folder / "model.ckpt")}
    settings["trainer"] = {"plugins": [SlowDisk(DELAY)]}
    guarded, unguarded = start(train, **settings), start(train, **settings, guarded=False)
    assert guarded.wait().finished(quiet=True).result()["steps"] == 20
    assert any(unguarded.wait().codes)
    slowest = guarded.report("status.json")["phases"]["load_checkpoint"]["slowest"][0]
    assert slowest["rank"] == 1 and slowest["last"] >= DELAY


def save_at_end(rank):
    rank.save()


def test_equally_slow_replay_shows_progress_and_no_alarm():
    settings = {"data": one_slow_stream, "start": forwarded, "guilty": [0, 1], "delay": 6}
    job = run(train, **settings, timeout=TIMEOUT, options={"warn_after": 2, "stall_timeout": 3}).finished(quiet=True)
    assert "/40 batches" in job.output and "ETA" in job.output
    assert job.output.count("fast_forward: 40 batches replayed (rank 0 ") == 1


def lone_phase_between_steps(rank):
    if rank.at(12, 0):
        evaluate_on_rank_0(rank)


@needs_gloo_timeouts
def test_a_lone_phase_between_steps_fails_once_and_is_then_remembered():
    settings = {"after": lone_phase_between_steps, "delay": 14, "steps": 14, "timeout": TIMEOUT, **STEADY}
    first = run(train, **settings)
    assert "on all ranks" in first.verdict("stalled", [0])["advice"]
    second = run(train, **settings, folder=first.folder)
    assert second.codes == [0, 0] and len(second.incidents) == 1


def endless_phase(rank):
    if rank.at(2):
        with phase("endless") as progress:
            while rank.rank == 1:
                time.sleep(0.1)
                progress.advance()


@needs_gloo_timeouts
def test_max_wait_caps_a_wait_that_progress_extends():
    job = run(train, after=endless_phase, timeout=TIMEOUT, options={"max_wait": 5})
    assert "max_wait" in job.verdict("stalled", [1])["advice"]


def fits_again_and_is_slow(rank):
    """Rank 1 lags, so rank 0's guard lives on into the second call, where rank 0 waits beyond the timeout."""
    time.sleep(2 * rank.rank)
    rank.hooks = {"start": rank_1_enters_alone}
    rank.trainer.fit_loop.max_epochs += 1
    rank.trainer.fit(rank.model)


def rank_1_enters_alone(rank):
    if rank.rank == 1:
        with phase("tokenize") as progress:
            for _ in range(10 * DELAY):
                time.sleep(0.1)
                progress.advance()


@needs_gloo_timeouts
def test_a_slow_rank_survives_in_a_second_fit():
    job = run(train, api="trainer", timeout=TIMEOUT + 1, end=fits_again_and_is_slow).finished(quiet=True)
    assert job.result()["steps"] == 20


def test_the_guard_says_when_it_cannot_change_timeouts():
    assert ("cannot change gloo's timeouts" in run(train).finished(quiet=True).output) != GLOO_TIMEOUTS
