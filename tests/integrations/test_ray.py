"""Ray Train, through its example."""

from harness import program
from harness.examples import EXAMPLES

ENV = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}


def test_a_healthy_job_finishes():
    job = program(EXAMPLES / "ray_train.py", env=ENV, deadline=250).wait().finished(quiet=True)
    assert job.report("stragglers.json")["world_size"] == 2


def test_a_worker_that_reports_alone_is_named_and_ray_sees_the_failure():
    job = program(EXAMPLES / "ray_train.py", "--bug", env=ENV, deadline=250).wait()
    job.verdict("stalled", [0], "ray.train.report(")
    assert "WorkerGroupError" in job.output or "TrainingFailedError" in job.output


def test_a_dead_worker_costs_no_finished_step():
    job = program(EXAMPLES / "ray_train.py", "--crash", env=ENV, deadline=250).wait()
    assert set(job.codes) == {0}, job.gist
    saved = sorted(path.name for path in (job.folder / "checkpoints").glob("*.ckpt"))
    assert saved == ["step-00000015-rescue.ckpt", "step-00000032-final.ckpt"], job.gist
