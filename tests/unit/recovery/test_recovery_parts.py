"""Recovery's arguments, its clock, its votes, and its checks of memory and of values."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch

from lightning_collguard import Recovery, recover
from lightning_collguard._internals.compat.strategies import ScalerUpdates
from lightning_collguard.recovery.settings import Settings
from lightning_collguard.recovery.snapshots import finite, host
from lightning_collguard.recovery.stops.agreement import Request, StopCause, combine
from lightning_collguard.recovery.stops.clock import Clock
from lightning_collguard.recovery.votes import Votes


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"every": 0}, ValueError),
        ({"every": 1.5}, TypeError),
        ({"every": True}, TypeError),
        ({"every": timedelta(0)}, ValueError),
        ({"snapshot_every": 0}, ValueError),
        ({"snapshot_every": "10s"}, TypeError),
        ({"keep": 0}, ValueError),
        ({"stop_after": -1}, ValueError),
        ({"stop_after": "1h"}, ValueError),
        ({"dirpath": None}, TypeError),
        ({"dirpath": ""}, ValueError),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        Recovery(**{"dirpath": "ckpts", **arguments})


def test_recover_points_a_trainers_user_to_the_callback():
    with pytest.raises(TypeError, match="use the Recovery callback"):
        recover(object(), {}, "ckpts")


def test_a_spawned_rank_gets_its_parents_deadline():
    callback = Recovery("ckpts", stop_after=timedelta(hours=1))
    assert pickle.loads(pickle.dumps(callback))._settings == callback._settings


def clock(limits=(), **given):
    return Clock(0, dict(limits), Settings.parse("ckpts", given.get("every"), given.get("snapshot_every"), 2, None))


def trained(clock):
    for now in (0, 1):
        clock.at_safe_point(now, pause_follows=False)
    return clock


def test_a_stop_is_due_in_time_for_two_steps_and_two_saves():
    own = clock({StopCause.TIME_LIMIT: 3600})
    own.at_safe_point(0, pause_follows=False)
    assert own.due_stop(3599) is None
    own.at_safe_point(10, pause_follows=False)
    own.saved(110, seconds=100)
    assert (own.due_stop(3319), own.due_stop(3320)) == (None, StopCause.TIME_LIMIT)


def test_the_interval_between_saves_runs_from_the_end_of_the_last():
    own = trained(clock(every=timedelta(seconds=60)))
    assert [own.take_due_save(now) for now in (59, 60, 61)] == [False, True, False]
    own.began_writing(60)
    assert not own.take_due_save(1000)
    own.saved(100, seconds=40)
    assert [own.take_due_save(now) for now in (159, 160)] == [False, True]


@pytest.mark.parametrize(("writing", "interval"), [(5, 600), (100, 1000)])
def test_by_default_a_save_is_due_every_ten_minutes_unless_writing_is_slow(writing, interval):
    own = trained(clock())
    own.saved(0, writing)
    assert [own.take_due_save(now) for now in (interval - 1, interval)] == [False, True]


@pytest.mark.parametrize(("cost", "interval"), [(0.01, 10), (0.5, 100)])
def test_by_default_snapshots_take_half_a_percent_of_the_time(cost, interval):
    own = trained(clock())
    own.held_up(0, cost, is_snapshot=True)
    own.held_up(0, cost, is_snapshot=True)
    assert [own.take_due_snapshot(now) for now in (interval - 1, interval)] == [False, True]


@pytest.mark.parametrize("costs", [[3], [0.01, 3], [3, 0.01]])
def test_one_slow_snapshot_does_not_put_the_next_off(costs):
    own = trained(clock())
    for cost in costs:
        own.held_up(0, cost, is_snapshot=True)
    assert [own.take_due_snapshot(now) for now in (9, 10)] == [False, True]


def test_the_ranks_stop_at_a_step_that_none_has_passed():
    requests = [Request(7, stop=StopCause.STOP_AFTER), Request(8, save=True), Request(7, stop=StopCause.SIGTERM)]
    assert combine(requests) == Request(8, save=True, stop=StopCause.SIGTERM)


def test_a_vote_that_one_rank_gives_up_on_is_abandoned_for_all():
    store, ranks = torch.distributed.HashStore(), [Votes("run", 2) for _ in range(2)]
    assert [each.decide(store, "first", 1, sum, lambda: True) for each in ranks] == [None, None]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda each: each.decide(store, "second", 2, sum, lambda: False), ranks)) == [4, 4]


def test_a_scalers_step_counts_even_if_it_is_skipped():
    scaler = torch.amp.GradScaler("cpu")
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    updates = ScalerUpdates([None, scaler, torch.amp.GradScaler("cpu", enabled=False)])
    counted = []
    for steps in (True, False, True):
        scaler.scale(weight.sum() * torch.inf).backward()
        if steps:
            scaler.step(optimizer)
            scaler.update()
        counted.append(updates.take_update())
    assert counted == [True, False, True] and weight.item() == 1


@pytest.mark.parametrize("version", [1, 2])
def test_snapshots_may_take_a_quarter_of_the_tightest_cgroup(version, tmp_path, monkeypatch):
    names = {1: ("memory", "memory.limit_in_bytes", "total_rss"), 2: ("", "memory.max", "anon")}[version]
    for group, limit in (("job", 4000), ("job/step", "max" if version == 2 else 2**62)):
        (folder := tmp_path / names[0] / group).mkdir(parents=True)
        (folder / names[1]).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(f"{names[2]} 1000\ncache 2500\n")
    (tmp_path / "own").write_text(f"3:cpu:/other\n4:{names[0]}:/job/step\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    assert host.memory_for_snapshots() == (1000, 4000)


def test_only_real_infinities_and_nans_are_found():
    values = [
        torch.full((4,), 6e4).half(),
        torch.tensor([1, -torch.inf]),
        "text",
        torch.tensor([torch.nan]),
        torch.ones(0),
    ]
    assert list(finite.nonfinite(values)) == [(1, "infinite"), (3, "NaN")]


def test_under_a_time_limit_an_early_save_shows_how_long_the_last_will_take():
    clock = Clock(0, {StopCause.TIME_LIMIT: 100}, Settings.parse("ckpts", 10**6, None, 2, None))
    for now in (1, 2):
        clock.at_safe_point(now, pause_follows=False)
    assert [clock.take_due_save(now) for now in (17, 19, 20)] == [False, True, False]
    clock.began_writing(19)
    clock.saved(39, 20)
    assert [clock.due_stop(now) for now in (47, 49)] == [None, StopCause.TIME_LIMIT]
    clock.set_limit(StopCause.TIME_LIMIT, 200)
    assert clock.due_stop(100) is None
