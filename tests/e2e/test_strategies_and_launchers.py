"""Options, strategies and launchers."""

import pickle
import time
from datetime import timedelta

import lightning as L
import pytest
import torch.distributed as dist
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy, SingleDeviceStrategy
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import dataloader

from harness import run, start, train
from harness.abilities import needs_gloo_timeouts
from harness.gallery import is_killed, raises, sleeps
from harness.jobs import until, until_guard_threads_end
from lightning_collguard import CollGuard, guard, phase
from lightning_collguard._internals.compat import backends


@pytest.mark.parametrize("make", [CollGuard, lambda **options: guard(DDPStrategy(), **options)])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("warn_after", -1),
        ("warn_after", None),
        ("warn_after", True),
        ("stall_timeout", "soon"),
        ("stall_timeout", timedelta(0)),
        ("max_wait", float("nan")),
        ("on_stall", "kill"),
        ("on_incident", "print"),
        ("report_dir", 3),
        ("stragglers", "no"),
        ("stall_timeut", 5),
    ],
)
def test_a_wrong_option_fails_at_construction_quoting_the_value(make, name, value):
    with pytest.raises((TypeError, ValueError)) as caught:
        make(**{name: value})
    assert name in str(caught.value) and repr(value) in str(caught.value)


@pytest.mark.parametrize("value", ["ddp", DDPStrategy, None])
def test_guard_wants_a_strategy_instance(value):
    with pytest.raises(TypeError, match="strategy instance"):
        guard(value)


class Mine(DDPStrategy):
    colour = "red"


@pytest.mark.parametrize("cls", [DDPStrategy, FSDPStrategy, Mine, L.pytorch.strategies.DDPStrategy])
def test_guard_returns_its_argument_which_survives_pickling(cls):
    strategy = cls()
    assert guard(guard(strategy, warn_after=1), max_wait=9) is strategy and isinstance(strategy, cls)
    copy = pickle.loads(pickle.dumps(strategy))
    assert type(copy) is type(strategy) and vars(copy)["_collguard_options"].warn_after == 1


def test_a_single_device_is_left_alone(tmp_path):
    settings = {"max_steps": 2, "logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
    trainer = L.Trainer(accelerator="cpu", callbacks=[CollGuard()], **settings)
    trainer.fit(BoringModel())
    fabric = L.Fabric(strategy=guard(SingleDeviceStrategy()))
    fabric.launch()
    with phase("anything", total=2) as progress:
        progress.advance()
    assert trainer.global_step == 2 and not list(tmp_path.glob("**/incident-*"))


def test_disabled_by_the_environment(api):
    job = run(train, api=api, step=sleeps, timeout=3, env={"COLLGUARD_DISABLE": "1"}, ranks=[0])
    assert "collguard" not in job.output and "Timed out" in job.output


def test_callback_and_strategy_together_run_one_guard():
    job = run(train, api="trainer", guarded="both", step=sleeps, options={"stall_timeout": 2})
    job.verdict("stalled", [1])
    assert job.output.count("guarding 2 ranks") == 1


def test_reports_go_to_the_loggers_folder_and_history_beside_the_versions():
    settings = {"trainer": {"logger": TensorBoardLogger("logs")}, "start": short_phase, "seconds": 0.1}
    job = run(
        train,
        api="trainer",
        **settings,
        step=sleeps,
        options={"stall_timeout": 2},
    )
    assert list(job.folder.glob("logs/lightning_logs/version_0/collguard/incident-*.json"))
    assert (job.folder / "logs/lightning_logs/collguard/history.json").exists()


LAUNCHERS = {
    "lightning": {"launcher": "self"},
    "torchrun": {"launcher": []},
    "spawn": {"launcher": "self", "strategy": {"start_method": "spawn"}},
    "fork": {"launcher": "self", "strategy": {"start_method": "fork"}},
}


@pytest.mark.parametrize(
    ("launcher", "api", "fault", "kind", "guilty"),
    [
        ("lightning", "trainer", None, None, 1),
        ("lightning", "trainer", sleeps, "stalled", 0),
        ("lightning", "fabric", is_killed, "dead", 1),
        ("lightning", "trainer", is_killed, "dead", 0),
        ("torchrun", "fabric", None, None, 1),
        ("torchrun", "fabric", is_killed, "dead", 0),
        ("torchrun", "trainer", raises, "raised", 1),
        ("spawn", "trainer", None, None, 1),
        ("spawn", "fabric", raises, "raised", 1),
        ("fork", "fabric", None, None, 1),
        ("fork", "trainer", sleeps, "stalled", 1),
        ("fork", "trainer", is_killed, "dead", 1),
        ("fork", "trainer", raises, "raised", 0),
    ],
)
@pytest.mark.sampled
def test_under_each_launcher(launcher, api, fault, kind, guilty):
    settings = {"step": fault, "options": {"stall_timeout": 4}} if fault else {"new_interpreters": True}
    job = run(train, api=api, guarded="strategy", guilty=[guilty], deadline=150, **LAUNCHERS[launcher], **settings)
    if fault:
        job.verdict(kind, [guilty])
    else:
        assert job.finished(quiet=True).result(1)["steps"] == 10 and "guarding 2 ranks" in job.output


def timeout_of(group):
    return backends.of_group(group)[0].get_timeout()


def notes_timeouts(rank):
    if rank.at(1):
        rank.notes["opened"] = timeout_of(dist.group.WORLD)
        rank.short, rank.long = (dist.new_group(timeout=timedelta(seconds=seconds)) for seconds in (5, 500))
        rank.notes["made"] = timeout_of(rank.short)
    if rank.at(18):
        rank.notes["steady"] = [timeout_of(group) for group in (dist.group.WORLD, rank.short, rank.long)]
        with phase("anything"):
            rank.notes["in a phase"] = timeout_of(rank.short)


def notes_what_is_left(rank):
    rank.notes["after"] = [timeout_of(group) for group in (dist.group.WORLD, rank.short, rank.long)]
    dist.destroy_process_group()
    until_guard_threads_end(20)
    patched = [dataloader._BaseDataLoaderIter.__next__, dist.distributed_c10d._new_process_group_helper]
    rank.notes["patched"] = [each for each in patched if "collguard" in each.__code__.co_filename]
    rank.finish(rank.model)


def above(limit):
    """The backstop that lets the guard give its verdict first."""
    return pytest.approx(1.05 * limit + 5, abs=0.05 * limit + 4.9)


@needs_gloo_timeouts
@pytest.mark.parametrize(
    ("options", "steady"), [({}, [above(60), 5, 500]), ({"stall_timeout": 20}, [above(20), 5, above(20)])]
)
def test_timeouts_open_close_and_are_given_back(options, steady):
    settings = {"after": notes_timeouts, "end": notes_what_is_left, "steps": 20, "pause": 0.25}
    job = run(train, api="trainer", timeout=60, options=options, **settings).finished(quiet=True)
    seen = job.result(1)
    assert min(seen["opened"], seen["made"], seen["in a phase"]) >= 12 * 3600
    assert seen["steady"] == steady
    assert seen["after"] == [60, 5, 500] and not seen["patched"]


def short_phase(rank):
    with phase("tokenize"):
        rank.mark("inside")
        time.sleep(rank.seconds)


def test_auto_uses_the_history_of_an_earlier_run():
    settings = {"start": short_phase, "options": {"stall_timeout": "auto"}}
    first = run(train, **settings, seconds=0.5).finished(quiet=True)
    assert "stall timeout 30 min" in first.output and first.report("history.json")["longest"]["tokenize"] >= 0.5
    second = start(train, **settings, seconds=1000, folder=first.folder)
    try:
        second.await_mark("inside")
        until(lambda: second.report("status.json")["stall_timeout"].startswith('2 min (stall_timeout="auto"'), 30)
    finally:
        second.kill()
