"""On real ranks, the slow one and its cause are named: in files, on the console and in TensorBoard."""

import csv
import gc
import json
import os
import time

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, Dataset

from harness import Rank, run, train
from harness.abilities import GLOO_TIMEOUTS
from harness.training import line_up
from lightning_collguard import RankSkew
from lightning_collguard.stragglers.scoring import CAUSES


class SlowSamples(Dataset):
    def __init__(self, size, pause):
        self.size, self.pause = size, pause

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.pause)
        return (torch.ones(8),)


def slow_data(rank):
    return DataLoader(SlowSamples(rank.steps * rank.world, rank.delay * (rank.rank in rank.guilty)))


def dawdles(rank):
    time.sleep(rank.delay * (rank.rank in rank.guilty))


def busies_the_device(rank):
    torch.cuda._sleep(int(1.7e9 * rank.delay) * (rank.rank in rank.guilty))


class Cycle:
    def __init__(self, delay):
        self.delay, self.me = delay, self

    def __del__(self):
        time.sleep(self.delay)


def collects(rank):
    if rank.rank in rank.guilty:
        Cycle(rank.delay)
        gc.collect(0)


HOOKS = {
    "data": {"data": slow_data},
    "compute": {"step": dawdles},
    "gc": {"step": collects},
    "host": {"after": dawdles},
}


SLOW = {"steps": 70, "pause": 0.04, "delay": 0.04}


def named(job):
    return [(each["rank"], each["cause"]) for each in job.report("stragglers.json")["stragglers"]]


@pytest.mark.parametrize(
    ("api", "kind", "cause", "guilty"),
    [
        *((api, "ddp", cause, index % 3) for api in ("fabric", "trainer") for index, cause in enumerate(CAUSES)),
        ("fabric", "fsdp2", "data", 1),
        ("trainer", "fsdp2", "compute", 2),
    ],
)
@pytest.mark.sampled
def test_on_real_ranks(api, kind, cause, guilty):
    job = run(train, api=api, kind=kind, world=3, guilty=[guilty], **SLOW, **HOOKS[cause]).finished(quiet=True)
    assert named(job) == [(guilty, cause)], job.gist
    assert job.output.count("collguard: where the run's") == 1 and f"Rank {guilty} on " in job.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("api", "kind"), [("fabric", "ddp"), ("trainer", "ddp"), ("fabric", "fsdp"), ("trainer", "fsdp2")]
)
@pytest.mark.parametrize(("cause", "hooks"), [("data", HOOKS["data"]), ("compute", {"step": busies_the_device})])
def test_on_nccl(api, kind, cause, hooks):
    job = run(train, api=api, kind=kind, gpu=True, steps=70, delay=0.15, deadline=200, **hooks).finished(quiet=True)
    assert named(job) == [(1, cause)], job.gist


def test_a_healthy_job_names_nobody(api):
    job = run(train, api=api, steps=70, pause=0.05).finished(quiet=True)
    assert named(job) == [] and len(job.report("stragglers.json")["ranks"]) == 2


def test_even_a_short_run_leaves_a_report(api):
    job = run(train, api=api, steps=2).finished(quiet=True)
    assert named(job) == [] and "collguard: reached step 2 in " in job.output, job.gist
    assert job.output.count("collguard: ") == 2 + (not GLOO_TIMEOUTS), job.gist  # an older torch gets a note


def saves_and_dawdles(rank):
    dawdles(rank)
    if rank.at(10):
        rank.save()


def events(folder):
    found = EventAccumulator(str(folder), {"tensors": 0, "images": 0, "scalars": 0})
    found.Reload()
    return found


def text_of(found, tag):
    return found.Tensors(f"collguard/{tag}/text_summary")[-1].tensor_proto.string_val[0].decode()


def test_the_jobs_own_loggers_get_tables_scalars_and_a_heatmap():
    loggers = {"logger": [TensorBoardLogger("logs"), CSVLogger("csv")]}
    job = run(train, api="trainer", after=saves_and_dawdles, trainer=loggers, **SLOW).finished(quiet=True)
    found = events(job.folder / "logs/lightning_logs/version_0")
    assert "| **rank 1** |" in text_of(found, "stragglers") and "save&#95;checkpoint" in text_of(found, "time_by_phase")
    assert len([tag for tag in found.Tags()["scalars"] if tag.startswith("collguard")]) == 3
    assert min(found.Tags()["tensors"]) == "collguard/stragglers/text_summary"
    last = found.Scalars("collguard/slowest_rank_ratio")[-1]
    assert last.step == 70 and last.value > 1.2
    assert found.Images("collguard/ranks_over_time")[-1].encoded_image_string.startswith(b"\x89PNG")
    with open(job.folder / "csv/lightning_logs/version_0/metrics.csv") as file:
        assert float(list(csv.DictReader(file))[-1]["collguard/slowest_rank_ratio"]) > 1.2


def sleeps(rank):
    if rank.strikes(50):
        time.sleep(1000)


def test_without_a_logger_events_go_to_the_report_folder_and_stay_current():
    job = run(train, after=dawdles, step=sleeps, options={"stall_timeout": 3}, **SLOW)
    found = events(job.folder / "collguard")
    assert "rank 1 stalled" in text_of(found, "incidents") and "rank 1" in text_of(found, "stragglers")
    assert json.loads((job.folder / "collguard/stragglers.json").read_text())["format"] == 1


def times_a_section():
    line_up()
    torch.distributed.init_process_group("gloo")
    metric, rank = RankSkew(), int(os.environ["RANK"])
    for _ in range(rank):  # rank 0 has no update
        metric.update([0, 0.1, 0.3, 0.1][rank])
    Rank({}, {}).publish({name: value.item() for name, value in metric.compute().items()})


def test_rank_skew():
    assert run(times_a_section, world=4).finished().result(3) == {"slowest_rank": 2, "ratio": pytest.approx(3)}
