"""Jobs on a real SLURM, with the batch scripts of docs/guides/slurm.md. ``make test-slurm`` runs these."""

import os
import pickle
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from harness import cluster, jobs, recovering
from harness.recovering import Attempts, Fault
from lightning_collguard.diagnosis import limits
from lightning_collguard.recovery.saving import writing

pytestmark = pytest.mark.timeout(900)

DOCS = (Path(__file__).parents[2] / "docs" / "guides" / "slurm.md").read_text()
SRUN, TORCHRUN, NO_SRUN = re.findall(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", DOCS, re.DOTALL)
WITHOUT_RUNNER = SRUN.replace("collguard run ", "")


@pytest.fixture
def slurm():
    assert shutil.which("slurmd") and os.geteuid() == 0, "This needs root, slurmctld, slurmd, slurm-client and munge."
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, cluster.running(Path(folder)) as running:
        yield running


def train(**settings):
    """Train slowly for as long as the test is striking at the job, and then quickly."""

    def pace(run):
        Path(f"mark-step-{os.environ.get('SLURM_RESTART_COUNT', 0)}").touch()
        run.pause = 0.0 if Path("hurry").exists() else 0.25

    limits.AUTO_FLOOR = 10.0
    settings["dirpath"] = f"ckpts{os.environ.get('SLURM_ARRAY_TASK_ID', '')}"
    settings["hooks"] = {"after": pace, **settings.get("hooks", {})}
    recovering.train(recovery={"snapshot_every": None}, **settings)


class Submitted:
    """A job of two ranks, each on a node of its own unless the script has no srun."""

    def __init__(self, slurm, folder, script=SRUN, *flags, **settings):
        self.slurm, self.folder, self.job = slurm, folder, jobs.Job(folder, 2, 200)
        self.settings = {"epochs": 2, **settings}
        (folder / "job.pickle").write_bytes(pickle.dumps((train, self.settings)))
        (folder / "train.py").write_text("from harness import rank_main\nrank_main.main('.')\n")
        for_cpus = re.sub(r"#SBATCH --gpus.*\n", "", script)
        (folder / "job.sh").write_text(for_cpus.replace("node=8", "node=1"))
        self.env = {
            "JOB_WORLD": "2",
            "JOB_NODES": "1" if script is NO_SRUN else "2",
            "JOB_DEVICE": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": f"{jobs.ENV['PYTHONPATH']}{os.pathsep}{Path(__file__).parent}",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.id = self.submit(flags)

    def submit(self, flags):
        command = ["sbatch", "--parsable", "--output=process-%j.log", *flags, "job.sh"]
        return self.slurm.call(*command, cwd=self.folder, env=self.env)

    def await_steps(self, restarts=0):
        mark = self.folder / f"mark-step-{restarts}"
        while not mark.exists():
            assert self.slurm.call("squeue", "--noheader", f"--jobs={self.id}"), self.job.gist
            time.sleep(0.5)

    def hurry(self):
        (self.folder / "hurry").touch()

    def finishes(self, requeues):
        end = self.slurm.wait_for_end(self.id)
        # SLURM 24.11 starts a job that has had a GraceTime once more after it has finished, whatever the job does.
        allowed = (requeues, requeues + (end["Partition"] == "grace"))
        assert end["JobState"] == "COMPLETED" and int(end["Restarts"]) in allowed, self.job.gist
        expected = Attempts(self.folder, epochs=self.settings["epochs"], api=self.settings.get("api", "trainer"))
        assert self.job.result()["weights"] == expected.unbroken()["weights"], self.job.gist
        return self.job.gist


@pytest.mark.parametrize(
    "script", [SRUN, TORCHRUN, NO_SRUN, WITHOUT_RUNNER], ids=["srun", "torchrun", "no srun", "bare"]
)
def test_the_time_limit(slurm, tmp_path, script):
    job = Submitted(slurm, tmp_path, script, "--time=1", epochs=50)
    job.await_steps(restarts=1)
    job.hurry()
    output = job.finishes(requeues=1)
    assert "stopping for SLURM's time limit" in output and "TIME LIMIT" not in output, output


def saves_slowly(run):
    write = writing._write_file
    writing._write_file = lambda *given: (time.sleep(0 if Path("hurry").exists() else 18), write(*given))[1]


def test_the_time_limit_with_a_slow_first_save(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, SRUN, "--time=2", epochs=100, hooks={"before": saves_slowly})
    job.await_steps(restarts=1)
    job.hurry()
    output = job.finishes(requeues=1)
    assert re.search(r"resuming from .*-stop.ckpt", output) and "TIME LIMIT" not in output, output


def test_an_extended_time_limit_is_used(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, SRUN, "--time=1", epochs=42)
    job.await_steps()
    slurm.call("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")
    assert "stopping for" not in job.finishes(requeues=0)


@pytest.mark.parametrize(
    ("script", "partition", "times"),
    [(SRUN, "low", 6), (SRUN, "grace", 6), (WITHOUT_RUNNER, "grace", 6), (TORCHRUN, "grace", 1), (NO_SRUN, "grace", 1)],
    ids=["at once", "with grace", "bare", "torchrun", "no srun"],
)
def test_preemptions(slurm, tmp_path, script, partition, times):
    job = Submitted(slurm, tmp_path, script, f"--partition={partition}", epochs=100)
    for restarts in range(times):
        job.await_steps(restarts)
        slurm.preempt()
    job.await_steps(times)
    job.hurry()
    output = job.finishes(requeues=times)
    assert len(re.findall(r"resuming from .*-stop.ckpt", output)) == times and "attempt 1" not in output, output


def test_a_preemption_while_the_ranks_are_importing(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, SRUN, "--partition=grace")
    jobs.until(lambda: slurm.call("squeue", "--noheader", "--steps", f"--jobs={job.id}").count(f"{job.id}.0"), 60)
    slurm.preempt()
    job.finishes(requeues=1)


@pytest.mark.parametrize(
    "script", [SRUN, TORCHRUN, NO_SRUN, WITHOUT_RUNNER], ids=["srun", "torchrun", "no srun", "bare"]
)
def test_scancel_saves_and_is_final(slurm, tmp_path, script):
    job = Submitted(slurm, tmp_path, script, epochs=100)
    job.await_steps()
    slurm.call("scancel", job.id)
    end = slurm.wait_for_end(job.id)
    assert (end["JobState"], end["Restarts"]) == ("CANCELLED", "0"), job.job.gist
    assert Attempts(tmp_path).checkpoints()[-1].endswith("stop") and "requeued" not in job.job.output, job.job.gist


@pytest.mark.parametrize("script", [SRUN, TORCHRUN, NO_SRUN], ids=["srun", "torchrun", "no srun"])
def test_killed_ranks_and_a_hang_are_restarted_in_the_same_allocation(slurm, tmp_path, script):
    faults = [Fault("SIGKILL", rank=1, step=3), Fault("SIGKILL", rank=0, step=7), Fault("hang", step=10)]
    job = Submitted(slurm, tmp_path, script, faults=faults)
    verdicts = re.findall(r"attempt \d failed: (.*) at step", job.finishes(requeues=0))
    assert verdicts == ["rank 1 died", "rank 0 died", "rank 1 stalled"], job.job.gist


def test_a_job_that_is_given_up_has_failed(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, SRUN.replace("run srun", "run --restarts 0 srun"), faults=[Fault("SIGKILL")])
    end = slurm.wait_for_end(job.id)
    assert (end["JobState"], end["ExitCode"]) == ("FAILED", "86:0"), job.job.gist


def test_an_arrays_last_task_requeues_only_itself(slurm, tmp_path):
    job = Submitted(slurm, tmp_path, SRUN, "--array=0-1", epochs=100)
    jobs.until(lambda: job.job.output.count("holds no checkpoint") == 2, 200)
    slurm.call("scancel", "--batch", "--signal=USR1", f"{job.id}_1")
    job.await_steps(restarts=1)
    job.hurry()
    ends = [slurm.wait_for_end(f"{job.id}_{task}") for task in (0, 1)]
    assert [(end["JobState"], end["Restarts"]) for end in ends] == [("COMPLETED", "0"), ("COMPLETED", "1")]


def cannot_save(run):
    def fail(*_):
        raise OSError("the disk is broken")

    writing._write_file = fail
    run.recovery["stop_after"] = 1


@pytest.mark.parametrize("script", [SRUN, WITHOUT_RUNNER], ids=["srun", "bare"])
def test_a_stop_whose_save_fails_is_not_requeued_for_ever(slurm, tmp_path, script):
    job = Submitted(slurm, tmp_path, script, epochs=100, hooks={"before": cannot_save})
    end = slurm.wait_for_end(job.id)
    assert (end["JobState"], end["Restarts"]) == ("FAILED", "3") and "for ever" in job.job.output, job.job.gist


class BySubmitit(Submitted):
    def submit(self, flags):
        code = """
import submitit
from harness import rank_main
executor = submitit.SlurmExecutor("submitit")
to_one_file = ["--output=process-0.log", "--error=process-0.log"]
executor.update_parameters(nodes=2, ntasks_per_node=1, time=3, srun_args=to_one_file)
print(executor.submit(rank_main.main, ".").job_id)"""
        return self.slurm.call(sys.executable, "-c", code, cwd=self.folder, env=self.env)


def test_submitit(slurm, tmp_path, api):
    job = BySubmitit(slurm, tmp_path, api=api, epochs=100)
    job.await_steps(restarts=1)
    job.hurry()
    assert re.search(r"resuming from .*-stop.ckpt", job.finishes(requeues=1))
