"""A job goes on only with its own run, from that run's newest checkpoint, and one job uses a folder at a time."""

import csv
import json
import os
import pickle
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, Subset

from harness import jobs
from harness.abilities import OLD_LIGHTNING
from harness.small_experiment import DATA, Broken, Net, fit, make_trainer, names_in
from harness.training import hardware, make_strategy
from lightning_collguard import Recovery, ResumableLoader, recover
from lightning_collguard.recovery.checkpoints.folder import CheckpointFolder
from lightning_collguard.recovery.run import claim, description

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def contents(folder="ckpts"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and "work-" not in str(path)}


def break_at(step, **settings):
    with pytest.raises(Broken):
        fit(Net(breaks_at=step), **settings)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": {"rate": 0.5}}, "hparams rate was 0.05, and is 0.5"),
        ({"model": {"width": 6}}, r"shape of model.layers.0.weight was \[8, 4\], and is \[6, 4\]"),
        ({"model": {"decay": 0.1}}, "optimizer weight_decay was 0.0, and is 0.1"),
        ({"model": {"dropout": 0.4}}, r"layer model.layers.1 was Dropout\(p=0.2"),
        ({"model": {"seed": 1}}, "seed was 0, and is 1"),
        ({"loader": DataLoader(DATA[:8], 2)}, "loader data length was 16, and is 8"),
        ({"loader": DataLoader(DATA, 4)}, "loader batch size was 2, and is 4"),
        ({"loader": DataLoader(-DATA, 2)}, "loader content is not the same"),
        ({"limit_train_batches": 2}, "limit_train_batches was 1.0, and is 2"),
        ({"gradient_clip_val": 0.5}, "trainer gradient_clip_val was None, and is 0.5"),
        ({"ckpt_path": "pretrained.ckpt"}, "ckpt_path was not set"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value[:20],
)
def test_another_run_is_refused_before_it_trains_or_changes_a_file(change, named):
    fit(Net())
    before, model = contents(), Net(**change.get("model", {}))
    with pytest.raises(RuntimeError, match=f'(?s)ckpts holds another run.*{named}.*resume="never".*resume="always"'):
        fit(model, **{name: value for name, value in change.items() if name != "model"})
    assert model.trained == [] and contents() == before


def test_another_fold_is_refused_though_the_first_has_not_finished():
    break_at(3, loader=DataLoader(Subset(DATA, range(8)), 2))
    with pytest.raises(RuntimeError, match="choice of samples is not the same"):
        fit(Net(), loader=DataLoader(Subset(DATA, range(8, 16)), 2))


def test_length_workers_and_paths_may_differ():
    fit(Net(extra={"max_epochs": 2, "num_workers": 0, "out": "/runs/1", "data": {"cache_dir": "a"}}))
    model = Net(extra={"max_epochs": 3, "num_workers": 4, "out": "/runs/2", "data": {"cache_dir": "b"}})
    fit(model, max_epochs=3)
    assert model.trained == list(range(16, 24))


def test_what_scales_with_the_devices_may_differ_only_with_them():
    before = {description.DEVICES: "4", "hparams batch_size": "8", "optimizer lr": "0.4", "hparams depth": "2"}
    after = {**before, "hparams batch_size": "16", "optimizer lr": "0.2"}
    assert len(description.differences(before, after)) == 2
    assert description.differences(before, {**after, description.DEVICES: "2"}) == []
    assert len(description.differences(before, {**after, description.DEVICES: "2", "hparams depth": "3"})) == 1


def test_always_goes_on_and_lists_the_differences(capfd):
    break_at(5)
    fit(model := Net(rate=0.5), recovery={"resume": "always"})
    assert model.trained[0] == 5 and "hparams rate was 0.05, and is 0.5" in capfd.readouterr().err
    fit(Net(rate=0.5))


def test_never_sets_the_run_aside_where_it_can_be_resumed():
    break_at(5)
    fit(model := Net(rate=0.5), recovery={"resume": "never"})
    assert model.trained[0] == 0 and names_in("ckpts") == ["step-00000016-final.ckpt"]
    (aside,) = Path("ckpts").glob("set-aside-*")
    fit(model := Net(), recovery={"dirpath": aside})
    assert model.trained[0] == 5


@pytest.mark.parametrize("resume", ["auto", "never"])
def test_only_a_launchers_own_restart_is_never_refused(resume):
    def attempt(job, restarts, **settings):
        env = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": str(restarts)}
        return jobs.run(fit_alone, world=1, env=env, folder=Path.cwd(), resume=resume, **settings)

    attempt("7", 0, breaks_at=5, extra={"name": "at noon"})
    assert "first step 1" in attempt("7", 1, breaks_at=9, extra={"name": "at one"}).output
    other = attempt("8", 2, extra={"name": "at two"}).output
    assert ("first step 0" if resume == "never" else "holds another run") in other


def fit_alone(resume="auto", waits=False, kills_at=None, saves=None, **settings):
    model = Net(**settings)

    def before_step(step):
        if not model.trained:
            print("first step", step, flush=True)
            Path("ready-0").touch()
        jobs.until(lambda: not waits or Path("go").exists(), 60)
        if step == kills_at:
            os.kill(os.getpid(), signal.SIGKILL)

    model.before_step = before_step
    callbacks = [ModelCheckpoint("own", **saves)] if saves else []
    fit(model, recovery={"resume": resume, "snapshot_every": None}, callbacks=callbacks)
    print("weights", model.weights())


def test_a_second_live_job_is_refused_and_a_killed_one_holds_nothing_up(tmp_path):
    first = jobs.start(fit_alone, world=1, folder=tmp_path, waits=True, kills_at=3)
    jobs.until(Path("ready-0").exists, 60)
    with pytest.raises(RuntimeError, match="ckpts is in use by another job"):
        fit(Net())
    Path("go").touch()
    first.wait()
    fit(model := Net())
    assert model.trained


@pytest.mark.parametrize("is_renewed", [True, False])
def test_a_claim_from_another_host_counts_while_it_is_renewed(tmp_path, monkeypatch, is_renewed):
    monkeypatch.setattr(claim, "_RENEW_SECONDS", 0.05 if is_renewed else 60)
    monkeypatch.setattr(claim, "_STALE_SECONDS", 30 if is_renewed else 0.5)
    folder = CheckpointFolder(str(tmp_path))
    first, second = claim.Claim(folder, "b"), claim.Claim(folder, "a")
    first._own.namespace = "elsewhere"
    assert first.take() is None
    assert bool(second.take()) == is_renewed
    first.release(), second.release()


def test_deleting_the_checkpoints_starts_afresh():
    fit(Net(), callbacks=[ModelCheckpoint("own")])
    for path in Path("ckpts").glob("*.ckpt"):
        path.unlink()
    fit(model := Net(rate=0.5), callbacks=[ModelCheckpoint("own")])
    assert model.trained[0] == 0


def test_a_copied_project_goes_on_by_itself():
    os.mkdir("a"), os.chdir("a")
    break_at(5, logger=L.pytorch.loggers.CSVLogger("logs"))
    shutil.copytree(".", "../b")
    before = contents(Path.cwd())
    os.chdir("../b")
    fit(Net(), logger=L.pytorch.loggers.CSVLogger("logs"))
    assert contents(Path.cwd().parent / "a") == before and os.listdir("logs/lightning_logs") == ["version_0"]


def two_stages(model, recovery):
    trainer = make_trainer(recovery=recovery, max_epochs=1)
    trainer.fit(model, DataLoader(DATA, 2, shuffle=True))
    model.layers[0].weight.data.mul_(0.5)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, DataLoader(DATA, 2, shuffle=True))
    return model.weights()


def test_a_second_fit_goes_on_from_memory_and_is_resumed_too():
    expected = two_stages(Net(), None)
    with pytest.raises(Broken):
        two_stages(Net(breaks_at=13), {})
    assert two_stages(model := Net(), {}) == expected and model.trained[0] == 13


def evaluates_between_fits(model, recovery, folder="own", settings=(), **saves):
    saver = ModelCheckpoint(folder, **saves)
    trainer, loader = make_trainer(recovery=recovery, callbacks=[saver], **dict(settings)), DataLoader(DATA[:8], 2)
    seen = []
    for trainer.fit_loop.max_epochs in (1, 3, 4):
        trainer.fit(model, loader, loader)
        seen.append(torch.load(saver.best_model_path, weights_only=False)["global_step"])
        seen.append(trainer.validate(model, loader, ckpt_path="best", verbose=False))
    return seen, model.weights(), sorted(os.listdir(folder))


@pytest.mark.parametrize(
    ("breaks_at", "saves", "dirpath"),
    [
        (None, {}, "ckpts"),
        (9, {"monitor": "step", "mode": "max", "save_last": True}, "ckpts"),
        (14, {"monitor": "step", "mode": "max", "save_top_k": 2}, "memory://between-fits"),
    ],
)
def test_each_fit_leaves_the_script_its_best_file_though_a_later_fit_has_removed_it(breaks_at, saves, dirpath, capfd):
    expected = evaluates_between_fits(Net(), None, "unbroken", **saves)
    recovery = {"dirpath": dirpath}
    with suppress(Broken):
        assert evaluates_between_fits(Net(breaks_at=breaks_at), recovery, **saves) == expected
    assert evaluates_between_fits(model := Net(), recovery, **saves) == expected
    assert model.trained == list(range(breaks_at or 16, 16))
    assert evaluates_between_fits(Net(), recovery, **saves) == expected
    assert not re.search("collguard: (warning|note: this fit)", capfd.readouterr().err)


def evaluates_on_each_rank(breaks_at=None):
    settings = {"strategy": make_strategy("trainer"), **hardware()}
    Path(f"result-{os.environ['RANK']}").write_bytes(
        pickle.dumps(evaluates_between_fits(Net(breaks_at=breaks_at), {}, settings=settings)[:2])
    )


def test_all_ranks_find_the_best_file_that_a_later_fit_has_removed(tmp_path):
    expected = jobs.run(evaluates_on_each_rank, world=2).finished()
    assert all(jobs.run(evaluates_on_each_rank, world=2, folder=tmp_path, breaks_at=5).codes)
    job = jobs.run(evaluates_on_each_rank, world=2, folder=tmp_path).finished()
    assert [job.result(rank) for rank in (0, 1)] == [expected.result(rank) for rank in (0, 1)]
    assert names_in(tmp_path / "own") == names_in(expected.folder / "own")


def test_a_later_fit_that_overwrites_the_best_file_says_so_and_ends_the_same(capfd):
    expected = evaluates_between_fits(Net(), None, "unbroken", filename="best")
    with pytest.raises(Broken):
        evaluates_between_fits(Net(breaks_at=9), {}, filename="best")
    assert "this fit overwrites own/best.ckpt" in capfd.readouterr().err
    assert evaluates_between_fits(Net(), {}, filename="best")[1:] == expected[1:]


@pytest.mark.parametrize("way", ["tuner", "callback"])
def test_the_rate_is_found_on_the_first_state(way, capfd):
    if way == "callback" and OLD_LIGHTNING:
        pytest.skip("after the finder, Lightning 2.4 alone leaves out an epoch")

    def script(model, recovery):
        settings = {"num_training_steps": 16, "attr_name": "rate", "early_stop_threshold": None}
        trainer = make_trainer(recovery=recovery, callbacks=[LearningRateFinder(**settings)] * (way == "callback"))
        breaks_at, model.breaks_at = model.breaks_at, None
        model.on_train_start = lambda: setattr(model, "breaks_at", breaks_at if len(trainer.callbacks) > 1 else None)
        if way == "tuner":
            settings["num_training"] = settings.pop("num_training_steps")
            Tuner(trainer).lr_find(model, DataLoader(DATA, 2), **settings)
        trainer.fit(model, DataLoader(DATA, 2))
        return model.hparams.rate, model.weights()

    expected = script(Net(), None)
    with pytest.raises(Broken):
        script(Net(breaks_at=11), {})
    assert script(Net(), {}) == expected
    assert "collguard: warning" not in capfd.readouterr().err


def test_model_checkpoints_newer_file_wins_after_every_process_is_killed(tmp_path):
    saves = {"save_last": True, "every_n_train_steps": 6}
    expected = jobs.run(fit_alone, world=1, saves=saves).finished()
    jobs.run(fit_alone, world=1, folder=tmp_path, saves=saves, kills_at=7)
    job = jobs.run(fit_alone, world=1, folder=tmp_path, saves=saves).finished()
    assert "resuming from own/" in job.output and "first step 6" in job.output
    assert job.output.rpartition("weights")[2].splitlines()[0] in expected.output
    assert names_in(tmp_path / "own") == names_in(expected.folder / "own")


class SwapsForValidation(Net):
    def on_validation_start(self):
        self.layers[0].weight.data.neg_()

    def on_validation_end(self):  # after ModelCheckpoint's
        self.layers[0].weight.data.neg_()


def test_a_file_that_a_later_hook_outdates_is_not_resumed_from():
    settings = {"validates": True, "val_check_interval": 3, "recovery": {"snapshot_every": 100}}
    expected = fit(SwapsForValidation(), **{**settings, "recovery": None}).lightning_module.weights()
    with pytest.raises(Broken):
        fit(SwapsForValidation(breaks_at=5), callbacks=[ModelCheckpoint("own")], **settings)
    trainer = fit(model := SwapsForValidation(), callbacks=[ModelCheckpoint("own")], **settings)
    assert model.trained[0] == 3 and "ckpts" in trainer.ckpt_path and model.weights() == expected


@pytest.mark.parametrize("target", ["ckpts/step-00000008-periodic.ckpt", "own/epoch=0-step=8.ckpt"])
def test_a_new_ckpt_path_of_the_run_rolls_it_back_once(target):
    def settings():
        saver, logger = ModelCheckpoint("own", save_top_k=-1), L.pytorch.loggers.CSVLogger("logs")
        return {"recovery": {"every": 4, "keep": 9}, "callbacks": [saver], "logger": logger, "max_epochs": 3}

    expected = fit(Net(), **settings()).lightning_module.weights()
    rows = Path("logs/lightning_logs/version_0/metrics.csv").read_text()
    with pytest.raises(Broken):
        fit(model := Net(breaks_at=10), ckpt_path=target, **settings())
    (aside,) = Path("ckpts").glob("set-aside-*")
    assert model.trained[0] == 8 and {"step-00000024-final.ckpt", "epoch=2-step=24.ckpt"} <= set(names_in(aside))
    fit(model := Net(), ckpt_path=target, **settings())
    assert model.trained[0] == 10 and model.weights() == expected
    assert Path("logs/lightning_logs/version_0/metrics.csv").read_text() == rows == (aside / "metrics.csv").read_text()


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_script_may_pass_its_last_checkpoint_whenever_that_exists(save_last):
    break_at(11, callbacks=[ModelCheckpoint("own", save_last=save_last)])
    fit(model := Net(), callbacks=[ModelCheckpoint("own", save_last=save_last)], ckpt_path="own/last.ckpt")
    assert model.trained[0] == 11


def test_a_credential_among_the_hyperparameters_is_not_recorded():
    fit(Net(extra={"hf_token": "hunter2"}))
    assert "hunter2" not in Path("ckpts/.collguard/run.json").read_text()


def test_a_later_releases_record_is_left_alone():
    fit(Net())
    record = Path("ckpts/.collguard/run.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "format": 2}))
    with pytest.raises(OSError, match="upgrade"):
        fit(Net())


def fabric_loop(rate=0.05, config=None, **settings):
    fabric, net = L.Fabric(accelerator="cpu"), Net().layers
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), rate))
    loader = ResumableLoader(DataLoader(DATA, 2))
    handle = recover(
        fabric, {"model": model, "optimizer": optimizer, "loader": loader, "config": config}, "ckpts", **settings
    )
    handle.save()
    handle._supervisor.close()
    return handle.resumed_from


def test_recover_refuses_another_run_too():
    assert fabric_loop(config={"smoothing": 0.1}) is None
    with pytest.raises(
        RuntimeError, match=r"(?s)smoothing was 0.1, and is 0.2.*optimizer lr was 0.05, and is 0.5|lr was"
    ):
        fabric_loop(0.5, {"smoothing": 0.2})
    assert fabric_loop(0.5, resume="always") and fabric_loop(0.1, resume="never") is None


def test_a_job_that_may_be_another_experiment_is_told_so(monkeypatch, capfd):
    def says_after(*arguments, breaks_at=None):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        with suppress(Broken):
            fit(Net(breaks_at=breaks_at))
        return re.findall(r"resumes the run in ckpts, though (.*?)\.", capfd.readouterr().err)

    assert says_after("--alpha=hunter2", breaks_at=3) == says_after("--alpha=hunter2", breaks_at=6) == []
    assert "hunter2" not in Path("ckpts/.collguard/run.json").read_text()
    assert says_after("--alpha=2") == ["its command line has other arguments than the last attempt's"]
    assert says_after("--alpha=2") == ["this process has already trained that to its end"]


def test_steps_after_a_checkpoint_that_was_taken_away_are_logged_again():
    def logged_steps(breaks_at=None):
        with suppress(Broken):
            fit(Net(breaks_at=breaks_at), logger=L.pytorch.loggers.CSVLogger("logs"), recovery={"every": 12})
        rows = csv.DictReader(Path("logs/lightning_logs/version_0/metrics.csv").read_text().splitlines())
        return [int(row["step"]) for row in rows]

    first = logged_steps()
    Path("ckpts/step-00000016-final.ckpt").unlink()
    logged_steps(breaks_at=14)
    assert logged_steps() == [*first, *(step for step in first if step >= 12)]


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
@pytest.mark.parametrize("step", [5, 8])
def test_a_start_hook_that_sets_weights_does_not_undo_the_resume(hook, step):
    def halves(model):
        model.layers[0].weight.data.fill_(0.5)

    module = type("Halves", (Net,), {hook: halves})
    expected = fit(module(), recovery=None).lightning_module.weights()
    with pytest.raises(Broken):
        fit(module(breaks_at=step))
    assert fit(module()).lightning_module.weights() == expected
    assert fit(module()).lightning_module.weights() == expected


def test_a_job_that_changes_its_optimizer_is_told_that_it_cannot_be_resumed(capfd):
    class AddsAGroup(Net):
        def on_train_epoch_end(self):
            self.trainer.optimizers[0].add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    fit(AddsAGroup())
    assert capfd.readouterr().err.count("no longer those of configure_optimizers()") == 1


def test_another_batch_size_is_refused_though_the_loader_was_made_early():
    class CountsItsSteps(Net):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches
            return super().configure_optimizers()

    fit(CountsItsSteps())
    with pytest.raises(RuntimeError, match="batch size was 2, and is 4"):
        fit(CountsItsSteps(), loader=DataLoader(DATA, 4))


def test_data_of_any_kind_is_described_alike_each_time():
    def describe():
        dataset = Subset(range(16), range(16))
        dataset.held = [DATA.to_sparse_csr(), torch.nested.nested_tensor(list(DATA)), np.array([object()] * 16)]
        vars(dataset).update(zip("abc", dataset.held, strict=True))
        return dataset, description.of_loaders([DataLoader(dataset, 2)])

    (_, first), (_, second) = describe(), describe()
    assert first == second and set(first) == {"loader batch size", "loader data length", "loader choice of samples"}


def loop_with_nested_state(dirpath, breaks_at=None):
    fabric, net = L.Fabric(accelerator="cpu"), Net().layers
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.05))
    schedule, average = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5), torch.zeros(())
    loader = ResumableLoader(DataLoader(DATA, 2, shuffle=True))
    state = {"models": {"net": model, "steps": 0}, "optimizers": [optimizer, (schedule,)], "loader": loader}
    state.update(average=average, last=(data := DATA.clone())[:2])
    handle = recover(fabric, state, dirpath, every=1)
    for batch in loader:
        if state["models"]["steps"] == breaks_at:
            break
        fabric.backward(loss := model(batch).pow(2).mean())
        optimizer.step(), optimizer.zero_grad(), schedule.step()
        average.lerp_(loss.detach(), 0.1)
        state["last"] = batch
        state["models"]["steps"] += 1
    handle._supervisor._saver.writer.wait(30)
    handle._supervisor.close()
    return [each.tolist() for each in (*model.parameters(), average, data)], state["models"]["steps"]


def test_recover_resumes_what_lies_in_lists_and_dicts_or_is_updated_in_place(capfd):
    loop_with_nested_state("ckpts", breaks_at=5)
    assert loop_with_nested_state("ckpts") == loop_with_nested_state("unbroken")
    assert "resuming from ckpts/step-00000005" in (output := capfd.readouterr().err) and "warning" not in output


def test_a_checkpoint_in_which_a_list_was_pickled_whole_is_resumed(monkeypatch):
    def moments_after(steps):
        fabric, net = L.Fabric(accelerator="cpu"), Net().layers
        model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), 0.05))
        handle = recover(fabric, {"model": model, "optimizers": [optimizer]}, "ckpts", resume="always")
        for _ in range(steps):
            fabric.backward(model(DATA).sum()), optimizer.step(), optimizer.zero_grad(), handle.step()
        handle.save()
        handle._supervisor.close()
        return [each["exp_avg"].tolist() for each in optimizer.state.values()]

    with monkeypatch.context() as patches:
        patches.setattr(sys.modules[recover.__module__], "flattened", lambda state: state)
        saved = moments_after(2)
    assert saved and moments_after(0) == saved


def test_a_bad_resume_is_named():
    with pytest.raises(ValueError, match='resume must be "auto", "always" or "never", got True'):
        Recovery("ckpts", resume=True)
