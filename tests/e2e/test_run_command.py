"""``collguard run`` restarts a job until it has finished, and knows when not to."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import pytest
import torch

from harness import jobs, recovering, webhooks
from harness.recovering import Attempts, Fault
from lightning_collguard.diagnosis import limits


def start(folder, *options, **settings):
    return jobs.under_runner(recovering.train, *options, folder=folder, **settings)


def attempts_made(job):
    return len(list(job.folder.glob("process-*-0.log")))


def assert_is_unbroken(job, **settings):
    assert job.codes == [0] and not job.leftovers, job.gist
    assert job.result()["weights"] == Attempts(job.folder, **settings).unbroken()["weights"], job.gist


@pytest.mark.sampled
def test_a_job_finishes_through_its_faults_and_someone_is_told_of_each_once(api, tmp_path):
    faults = [Fault("SIGKILL", rank=0, step=2), Fault("raise", step=5)]
    with webhooks.listening() as (env, posts):
        job = start(tmp_path, api=api, faults=faults, env=env).wait()
    assert_is_unbroken(job, api=api)
    assert job.result()["trained"][0] == 6 and not list(tmp_path.glob(".collguard-run-*")), job.gist
    assert [post.get("kind", post["event"]) for post in posts] == ["dead", "restart", "raised", "restart"], posts
    assert "attempt 2 failed: rank 1 raised at step 5" in job.output and webhooks.SECRET not in job.output, job.gist


def test_it_gives_up_on_a_job_that_gets_no_further(tmp_path):
    with webhooks.listening() as (env, posts):
        job = start(tmp_path, world=1, faults=[Fault("raise", rank=0, times=9)], env=env).wait()
    assert job.codes == [1] and attempts_made(job) == 4, job.gist
    assert "ValueError: bad batch. Giving up, because 3 attempts in a row" in job.output, job.gist
    assert [post["event"] for post in posts] == ["restart"] * 3 + ["gave_up"]


def test_a_refused_job_is_not_started_again(api, tmp_path):
    Attempts(tmp_path, api=api, world=1).run().finished()
    job = start(tmp_path, api=api, world=1, width=8).wait()
    assert job.codes == [1] and attempts_made(job) == 1 and "would be refused too" in job.output, job.gist


def waits_for_a_signal(run):
    if run.step == 3:
        Path(f"mark-waiting-{run.rank}").touch()
        run.pause = 0.5


def is_still_importing(run):
    Path("mark-waiting-0").touch()
    time.sleep(1)
    run.pause = 0.5


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("number", "hooks"),
    [(signal.SIGTERM, {"after": waits_for_a_signal}), (signal.SIGUSR1, {"before": is_still_importing})],
)
def test_a_signal_stops_the_job_in_order_without_reaching_the_launcher(api, tmp_path, number, hooks):
    job = start(tmp_path, api=api, hooks=hooks)
    job.await_mark("waiting")
    os.kill(job.pid(0), number)
    assert job.wait().codes == [85] and attempts_made(job) == 1, job.gist
    assert f"stopping for {number.name}" in job.output and not job.leftovers, job.gist


def hangs_soon(run):
    limits.AUTO_FLOOR, limits.AUTO_MULTIPLE = 3.0, 1.0


def is_slow_in_step_4(run):
    if (run.step, run.rank) == (4, 1):
        time.sleep(1000 if os.environ["COLLGUARD_RESTART_COUNT"] == "0" else 7)


@pytest.mark.sampled
def test_a_standstill_ends_early_and_then_gets_its_full_timeout(api, tmp_path):
    hooks = {"before": hangs_soon, "forward": is_slow_in_step_4}
    job = start(tmp_path, api=api, hooks=hooks).wait()
    assert_is_unbroken(job, api=api)
    assert attempts_made(job) == 2 and job.output.count("Timeout: ") == 1, job.gist


@pytest.mark.sampled
@pytest.mark.parametrize("launcher", ["collguard run", "torchrun"])
def test_a_hang_is_ended_long_before_its_timeout(tmp_path, launcher):
    settings = {"hooks": {"before": hangs_soon}, "faults": [Fault("hang")]}
    if launcher == "torchrun":
        job = Attempts(tmp_path, **settings).run(**jobs.restarting(1))
    else:
        job = start(tmp_path, **settings).wait()
    assert_is_unbroken(job)
    (incident,) = [each for each in job.incidents if each["fatal"]]
    assert incident["culprits"] == [1] and "shortened" in incident["timeout"], job.gist


def warns_soon(run):
    hangs_soon(run)
    run.trainer = {"callbacks": [recovering.CollGuard(warn_after=4)]}


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_with_no_restart_to_come_a_hang_is_not_ended_but_its_snapshot_is_written(tmp_path, kind):
    attempts = Attempts(tmp_path, kind=kind, faults=[Fault("pause")])
    job = attempts.start(hooks={"before": warns_soon})
    assert jobs.until(lambda: "in case the job is killed" in job.output, 60, required=False), job.gist
    assert attempts.checkpoints() == ["4-periodic"]
    time.sleep(2.5)
    (tmp_path / "go-on").touch()
    assert job.wait().finished().result()["weights"] == attempts.unbroken()["weights"]
    assert attempts.checkpoints() == ["4-periodic", "12-final"] and "collguard: warning" not in job.output, job.gist


def compiles_slowly_in_step_4(run):
    def compiler(graph, inputs):
        time.sleep(6)
        return graph

    if (run.step, run.rank) == (4, 1):
        torch.compile(lambda values: values + 1, backend=compiler)(torch.ones(2))


def test_a_step_that_is_compiled_anew_is_not_ended_early(tmp_path):
    job = start(tmp_path, hooks={"before": hangs_soon, "forward": compiles_slowly_in_step_4}).wait().finished()
    assert attempts_made(job) == 1, job.gist


def fits_twice():
    shared = [L.Callback()]
    for width in (4, 8):
        run = recovering.Run({"width": width, "faults": [Fault("SIGKILL", rank=0)] * (width == 8)})
        settings = {"logger": L.pytorch.loggers.CSVLogger(f"logs-{width}"), "enable_progress_bar": False}
        settings.update(enable_model_summary=False, callbacks=shared)
        trainer = L.Trainer(max_epochs=2, limit_val_batches=0, enable_checkpointing=False, **settings)
        trainer.logger.log_hyperparams({"width": width})
        trainer.logger.save()
        trainer.fit(recovering.Module(run))


def test_recover_adds_recovery_to_each_trainer_of_an_unchanged_script(tmp_path):
    job = jobs.under_runner(fits_twice, "--recover", "kept", world=1, folder=tmp_path).wait().finished()
    assert attempts_made(job) == 2 and "resuming from kept/step-00000012-final" in job.output, job.gist
    assert [path.name for path in tmp_path.glob("logs-4/*/*")] == ["version_0"]
    assert list(tmp_path.glob("kept/trainer-2/step-00000012-final.ckpt")), job.gist


def fits_once(exit_code=0, **settings):
    trainer = L.Trainer(max_epochs=2, limit_val_batches=0, enable_checkpointing=False, logger=False)
    trainer.fit(recovering.Module(recovering.Run(settings)))
    if exit_code:
        sys.exit(exit_code)


def test_a_kill_that_the_shell_hides_is_restarted(tmp_path):
    settings = {"world": 1, "folder": tmp_path, "shell": '"$@" | cat', "faults": [Fault("SIGKILL", rank=0)]}
    job = jobs.under_runner(fits_once, "--recover", "kept", **settings).wait()
    assert job.codes == [0] and "rank 0 died while it was training" in job.output, job.gist
    assert (tmp_path / "kept/step-00000012-final.ckpt").exists()


def test_an_exit_code_after_training_has_finished_is_the_scripts_own(tmp_path):
    job = jobs.under_runner(fits_once, "--recover", "kept", world=1, folder=tmp_path, exit_code=3).wait()
    assert attempts_made(job) == 1 and job.codes != [0] and "its training had finished" in job.output, job.gist


def test_recover_does_not_hand_one_programs_checkpoint_to_the_next(tmp_path):
    job = jobs.under_runner(fits_once, "--recover", "kept", world=1, folder=tmp_path, shell='"$@"; "$@"').wait()
    assert job.codes == [1] and "An earlier program of this command" in job.output, job.gist
    assert "resuming" not in job.output and "would be refused too" in job.output, job.gist


def test_recover_gives_way_to_the_scripts_own_recovery(tmp_path):
    job = start(tmp_path, "--recover", "kept", world=1).wait().finished()
    assert "--recover is ignored" in job.output and not (tmp_path / "kept").exists(), job.gist


def test_without_recover_the_entry_point_adds_and_imports_nothing():
    code = """
import sys, importlib.metadata as m
(point,) = [each for each in m.entry_points(group="lightning.pytorch.callbacks_factory") if each.name == "collguard"]
before = set(sys.modules)
print(point.load()(), set(sys.modules) - before)"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == "[] {'lightning_collguard_plugin'}\n"


def run_plain(folder, *words, **settings):
    return jobs.program("-m", "lightning_collguard", "run", *words, folder=folder, deadline=30, **settings)


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["sh", "-c", 'echo "$0"', "--restarts a b"], 0, "--restarts a b"),
        (
            ["--", "sh", "-c", "echo once; exit 7"],
            7,
            "once\ncollguard: attempt 1 failed: the command exited with code 7",
        ),
        (["--recover", "x", "true"], 0, "--recover had no effect"),
        (["train.py"], 127, "Put python before a script"),
        (["--restarts", "-1", "true"], 2, "must be 0 or more"),
        ([], 2, "needs a command"),
    ],
)
def test_a_command_that_does_not_train_is_run_once(tmp_path, words, code, text):
    job = run_plain(tmp_path, *words).wait()
    assert job.codes == [code] and text in job.output and "Starting" not in job.output, job.output


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 85), (signal.SIGHUP, 85), (signal.SIGINT, 130)])
def test_a_signal_is_passed_on_and_only_a_detached_process_is_left(tmp_path, number, code):
    script = "setsid sleep 60 & sleep 61 & trap 'echo heard; exit 1' TERM HUP INT; touch mark-fault-0; wait"
    job = run_plain(tmp_path, "sh", "-c", script)
    job.await_mark()
    jobs.until(lambda: sum(process.name() == "sleep" for process in job.processes()) == 2, 30)
    os.kill(job.pid(0), number)
    jobs.until(lambda: job._codes() != [None], 30)
    left = [process.cmdline() for process in job.processes()]
    job.kill()
    assert (job._codes(), left, job.output) == ([code], [["sleep", "60"]], "heard\n")


@pytest.mark.parametrize(("status", "warning"), [(404, "HTTP status 404"), (None, "")])
def test_a_failing_webhook_holds_nothing_up_and_is_never_shown(tmp_path, status, warning):
    with webhooks.listening(status) as (env, posts):
        job = run_plain(tmp_path, "false", env=env).wait()
    assert job.codes == [1] and len(posts) == 1 and warning in job.output and webhooks.SECRET not in job.output
