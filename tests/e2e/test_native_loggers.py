"""wandb and MLflow get the guard's tables, heatmap and verdicts in their own forms. The real clients run offline."""

import json
import os
import time
from importlib.util import find_spec

import pytest
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.loggers.logger import DummyLogger
from test_loggers_at_the_end import OFFLINE, make_wandb

from harness import run, train

pytestmark = pytest.mark.skipif(not (find_spec("wandb") and find_spec("mlflow")), reason="needs wandb and mlflow")


def lags_and_may_stall(rank):
    time.sleep(0.04 * rank.rank)
    if rank.at(10):
        rank.save()
    if rank.stalls and rank.strikes(130):
        time.sleep(1000)


def finishes_wandb(rank):
    if rank.rank == 0 and rank.calls_finish:
        rank.loggers[0].experiment.finish()


def train_with_both(api, **settings):
    loggers = [DummyLogger()]
    if os.environ["RANK"] == "0":  # the imports take seconds
        loggers = [make_wandb(), MLFlowLogger(tracking_uri="file:./mlruns")]
        assert all(logger.experiment for logger in loggers)
    options = {"stall_timeout": 4, **({"logger": loggers} if api == "fabric" else {})}
    hooks = {"after": lags_and_may_stall, "end": finishes_wandb}
    train(
        api, options=options, trainer={"logger": loggers}, loggers=loggers, steps=140, pause=0.02, **hooks, **settings
    )


def rows(path):
    table = json.loads(path.read_text())
    return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def wandb_table(job, name):
    paths = job.folder.glob(f"wandb/offline-run-*/files/media/table/collguard/{name}_*.table.json")
    return rows(max(paths, key=lambda path: path.stat().st_mtime))


def mlflow_table(job, name):
    (tag,) = job.folder.glob("mlruns/*/*/tags/mlflow.loggedArtifacts")
    assert {"path": f"collguard/{name}.json", "type": "table"} in json.loads(tag.read_text())
    return rows(tag.parents[1] / "artifacts" / "collguard" / f"{name}.json")


@pytest.mark.parametrize(
    ("api", "ending"), [("trainer", "verdict"), ("trainer", "exit"), ("fabric", "exit"), ("fabric", "wandb.finish")]
)
@pytest.mark.sampled
def test_tables_pictures_and_verdicts_arrive(api, ending):
    job = run(train_with_both, api=api, stalls=ending == "verdict", calls_finish=ending == "wandb.finish", env=OFFLINE)
    job.verdict("stalled", [1]) if ending == "verdict" else job.finished(quiet=True)
    assert "collguard: warning" not in job.output, job.gist
    for table in (wandb_table, mlflow_table):
        slowest = table(job, "stragglers")[0]
        assert (slowest["rank"], slowest["slow in"]) == (1, "host") and slowest["own time / median"] > 1.5
        assert [row["phase"] for row in table(job, "resume_and_save")] == ["save_checkpoint"]
        shares = {row["use"]: row["share"] for row in table(job, "time")}
        assert shares["waiting on stragglers"] > 0.05 and sum(shares.values()) == pytest.approx(1, abs=0.01)
        if ending == "verdict":
            assert [row["ended"] for row in table(job, "attempts")] == ["rank 1 stalled"]
            (verdict,) = table(job, "incidents")
            assert (verdict["kind"], verdict["culprits"], verdict["fatal"]) == ("stalled", "rank 1", True)
    for folder in ("wandb/offline-run-*/files/media/images", "mlruns/*/*/artifacts"):
        assert next(job.folder.glob(f"{folder}/collguard/ranks_over_time*.png")).read_bytes().startswith(b"\x89PNG")
    (mlflow_run,) = job.folder.glob("mlruns/*/*/metrics/..")
    assert float((mlflow_run / "metrics/collguard/slowest_rank_ratio").read_text().split()[-2]) > 1.5
    if ending == "verdict":
        assert "rank 1 stalled" in (mlflow_run / "tags/collguard.verdict").read_text()
