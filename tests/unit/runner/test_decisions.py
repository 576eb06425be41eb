"""What ``collguard run`` makes of an attempt's exit code and notes, and of SLURM's word on the job."""

import signal

import pytest

from lightning_collguard.runner import decisions, slurm
from lightning_collguard.runner.decisions import AttemptsSoFar, Result
from lightning_collguard.runner.notes import EndReason, Note
from lightning_collguard.runner.slurm import SlurmAction, SlurmJob

FAULT = Result(EndReason.FAULT, "rank 1 died", 86)
FINISHED = Note("a", 1, 0.0, 0, has_finished=True)


def note(rank=0, ending=None, exit_code=None, step=5, reason="why"):
    return Note("a", 1, 0.0, rank, steps={"ckpts": step}, ending=ending, reason=reason, exit_code=exit_code)


@pytest.mark.parametrize(
    ("code", "notes", "signalled", "expected"),
    [
        (0, [note()], None, (None, 0)),
        (0, [note()], signal.SIGTERM, (None, 0)),
        (0, [note(0, EndReason.ERROR)], None, (None, 0)),  # the script has caught it
        (0, [note(0, EndReason.ERROR, 1)], None, (EndReason.ERROR, 1)),  # a shell script has hidden it
        (0, [note(0, EndReason.FAULT, 86), note(0)], None, (None, 0)),  # torchrun has restarted the rank
        (137, [note(0), note(1, EndReason.FAULT, 86)], None, (EndReason.FAULT, 86)),
        (1, [note(0, EndReason.STOPPED, 85), note(1, EndReason.STOPPED, 85)], None, (EndReason.STOPPED, 85)),
        (1, [note(0, EndReason.STOPPED, 86)], signal.SIGTERM, (EndReason.STOPPED, 86)),
        (1, [note(0, EndReason.STOPPED, 85), note(1, EndReason.ERROR, 1)], None, (EndReason.ERROR, 1)),
        (1, [note(0, EndReason.ERROR, 1), note(1, EndReason.NONFINITE, 86)], None, (EndReason.NONFINITE, 86)),
        (1, [note(0, EndReason.FAULT, 86)], signal.SIGTERM, (EndReason.STOPPED, 86)),
        (0, [note(0, EndReason.STOPPED, 0)], signal.SIGTERM, (EndReason.STOPPED, 85)),  # Lightning's own way to stop
        (1, [note(0, EndReason.INTERRUPTED)], None, (EndReason.INTERRUPTED, 130)),
        (1, [note()], signal.SIGINT, (EndReason.INTERRUPTED, 130)),
        (-9, [note()], None, (EndReason.FAULT, 137)),
        (-15, [], signal.SIGTERM, (EndReason.STOPPED, 85)),
        (85, [], None, (EndReason.STOPPED, 85)),
        (3, [], None, (EndReason.ERROR, 3)),
        (3, [], signal.SIGUSR1, (EndReason.ERROR, 3)),  # nothing has listened for it
        (1, [note()], signal.SIGUSR1, (EndReason.STOPPED, 85)),
        (3, [FINISHED], None, (EndReason.OWN_EXIT, 3)),
        (137, [FINISHED], None, (EndReason.FAULT, 137)),  # a later program was killed
        (1, [FINISHED, note(1)], None, (EndReason.FAULT, 1)),
    ],
)
def test_the_notes_count_for_more_than_the_exit_code(code, notes, signalled, expected):
    result = decisions.find_result(code, notes, signalled)
    assert (result.ending, result.exit_code) == expected


def test_a_rank_that_has_died_in_fit_is_a_fault_though_a_shell_has_hidden_it():
    fitting = Note("a", 1, 0.0, 0, is_fitting=True)
    assert decisions.find_result(0, [fitting], None, gone=[fitting]).ending is EndReason.FAULT
    assert decisions.find_result(0, [fitting], None).ending is None  # it may run in the background
    assert decisions.find_result(0, [FINISHED, fitting], None, gone=[fitting]).ending is None


def test_a_new_folder_in_each_attempt_is_no_progress_and_no_certain_resume():
    progress = AttemptsSoFar()
    for number in range(4):
        progress = progress.after([Note("a", 1, 0.0, steps={"": 10, f"outputs/{number}": 10})])
        assert decisions.will_restart(progress, 10) == (number == 0)
    assert "3 attempts in a row" in decisions.why_not_restart(FAULT, progress, 10)


def attempts_until_given_up(steps, most=10):
    progress = AttemptsSoFar()
    for step in steps:
        is_certain = decisions.will_restart(progress, most)
        progress = progress.after([note(step=step)])
        if objection := decisions.why_not_restart(FAULT, progress, most):
            assert not is_certain
            return progress.attempts, objection
    return None


def test_three_attempts_in_a_row_without_a_later_step_are_the_last():
    assert attempts_until_given_up([5, 5, 4, 6, 6, 6, 7]) is None
    assert attempts_until_given_up([5, 5, 4, 5, 9]) == (4, "3 attempts in a row have trained to no later step than 5")


@pytest.mark.parametrize("most", [0, 1, 4])
def test_restarts_are_limited(most):
    attempts, objection = attempts_until_given_up(range(1, 9), most)
    assert attempts == most + 1 and "--restarts" in objection


def test_a_second_fit_that_has_reached_a_lower_step_is_progress():
    first = AttemptsSoFar().after([note(step=100)])
    assert first.after([Note("a", 1, 0.0, steps={"ckpts": 100, "fold-2": 3})]).without_progress == 0


def test_an_error_before_training_is_tried_again_only_if_an_earlier_attempt_has_trained():
    error = Result(EndReason.ERROR, "the port is in use", 1)
    assert "had begun" in decisions.why_not_restart(error, AttemptsSoFar().after([]), 10)
    assert decisions.why_not_restart(error, AttemptsSoFar().after([note()]).after([]), 10) is None


def described(state, reason="None", restarts=0, preempted="None"):
    return (
        f"JobId=4 JobName=JobState=CANCELLED\n   JobState={state} Reason={reason} Dependency=(null)\n"
        f"   Requeue=1 Restarts={restarts} BatchFlag=1\n   StartTime=100 EndTime=160 Deadline=N/A\n"
        f"   PreemptEligibleTime=100 PreemptTime={preempted}\n   Comment=EndTime=5\n"
    )


@pytest.mark.parametrize(
    ("text", "fate"),
    [
        (described("RUNNING"), SlurmAction.RUNNING),
        (described("RUNNING", preempted=130), SlurmAction.PREEMPTED),
        (described("COMPLETING", "TimeLimit"), SlurmAction.TIMED_OUT),
        (described("COMPLETING"), SlurmAction.ENDED),
        (described("COMPLETING", preempted=130), SlurmAction.ENDED),
        (described("COMPLETING", "TimeLimit", restarts=1), SlurmAction.ENDED),
    ],
)
def test_scontrols_description_is_read(text, fate):
    assert slurm.parse(text) == SlurmJob(fate, 160.0)


@pytest.mark.parametrize(
    ("job", "is_asked", "has_saved", "restarts", "expected"),
    [
        (SlurmJob(), True, True, 50, True),
        (SlurmJob(), False, True, 0, False),
        (SlurmJob(), True, False, 2, True),
        (SlurmJob(), True, False, 3, False),
        (SlurmJob(SlurmAction.TIMED_OUT), False, True, 0, True),
        (SlurmJob(SlurmAction.PREEMPTED), False, False, 50, True),
        (SlurmJob(SlurmAction.ENDED), True, True, 0, False),
        (SlurmJob(is_batch=False), True, True, 0, False),
    ],
)
def test_when_a_job_is_requeued(monkeypatch, job, is_asked, has_saved, restarts, expected):
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    assert (slurm.why_not_requeue(job, is_asked=is_asked, has_saved=has_saved) is None) == expected
