"""A run that is broken and resumed leaves the logs, metrics, files and hooks' effects of the unbroken one."""

import os
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, Timer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger
from test_loggers_at_the_end import OFFLINE, make_wandb
from torch.utils.data import DataLoader

from harness import economy, experiments, jobs
from harness.small_experiment import DATA, Broken, Net, fit, make_trainer, names_in
from harness.training import hardware, make_strategy
from lightning_collguard import ExactResume, Recovery, ResumableLoader, guard, recover

pytestmark = pytest.mark.usefixtures("in_tmp_path")
SELDOM = {"snapshot_every": 4}


@pytest.mark.parametrize("seed", [2, 5, 9, 13])
@pytest.mark.sampled
def test_a_generated_experiment_ends_as_the_unbroken_one(seed):
    differing, struck, resumed = experiments.differences(seed)
    assert not differing, f"{experiments.Plan.draw(seed)}\n{struck}\n{resumed}"


@pytest.mark.gpu
@pytest.mark.parametrize("seed", [2, 7, 13, 14, 16, 21, 23])
def test_a_generated_experiment_ends_as_the_unbroken_one_on_nccl(seed):
    differing, struck, resumed = experiments.differences(seed, gpu=True)
    assert not differing, f"{experiments.Plan.draw(seed)}\n{struck}\n{resumed}"


def with_two_breaks(script):
    for breaks_at in (6, 11):
        with pytest.raises(Broken):
            script(breaks_at)
    return script(None)


@pytest.mark.parametrize("version", [None, 3, "mine"])
def test_folder_loggers_get_one_run_with_each_step_once(version):
    def script(breaks_at, folder=".", recovery=SELDOM):
        loggers = [CSVLogger(f"{folder}/csv", version=version), TensorBoardLogger(f"{folder}/tb", version=version)]
        fit(Net(breaks_at=breaks_at), logger=loggers, recovery=recovery, validates=True)

    script(None, "unbroken", None)
    with_two_breaks(lambda breaks_at: script(breaks_at, "broken"))
    assert experiments.logged_values(Path("broken")) == experiments.logged_values(Path("unbroken"))


def test_with_a_new_folder_for_each_attempt_there_is_one_curve_and_the_best_model():
    def script(breaks_at, recovery=SELDOM):
        folder = f"outputs/{breaks_at}" if recovery else "unbroken"
        saver = ModelCheckpoint(f"{folder}/best", monitor="val_loss", mode="max")
        trainer = make_trainer(recovery, [saver], logger=CSVLogger(folder), val_check_interval=2)
        trainer.logger.log_hyperparams({"folder": folder})  # before fit, as the Hydra template does
        trainer.fit(Net(breaks_at=breaks_at), DataLoader(DATA, 2), DataLoader(DATA[:4], 2))
        return Path(saver.best_model_path).name, saver.best_model_score

    assert with_two_breaks(script) == script(None, None)
    (found,), (expected,) = (experiments.logged_values(Path(each)).values() for each in ("outputs", "unbroken"))
    assert found == expected


def test_the_best_model_is_found_from_another_working_folder(tmp_path):
    def script(breaks_at):
        os.chdir(tempfile.mkdtemp(dir=tmp_path))  # as with hydra.job.chdir
        saver, recovery = ModelCheckpoint(monitor="val_loss", mode="max"), {"dirpath": tmp_path / "ckpts"}
        settings = {"validates": True, "val_check_interval": 2, "logger": CSVLogger("logs")}
        fit(Net(breaks_at=breaks_at), callbacks=[saver], recovery=recovery, **settings)
        return Path(saver.best_model_path).resolve()

    assert [with_two_breaks(script)] == list(tmp_path.rglob("epoch=*.ckpt"))


def test_a_version_that_the_user_changes_wins(capfd):
    with pytest.raises(Broken):
        fit(Net(breaks_at=6), logger=CSVLogger("."))
    assert fit(Net(), logger=CSVLogger(".", version=1)).logger.version == 1
    assert "CSVLogger logs to another run than before" in capfd.readouterr().err


@pytest.mark.parametrize("recovery", [{}, None], ids=["Recovery", "without"])
def test_a_kill_while_the_csv_file_gets_a_new_column_loses_no_row(recovery, monkeypatch):
    logger = fit(Net(), logger=CSVLogger("."), recovery=recovery).logger
    before = (path := Path(logger.log_dir, "metrics.csv")).read_text()
    monkeypatch.setattr("csv.DictWriter.writerows", lambda *_: sys.exit())
    logger.log_metrics({"new": 1.0}, 50)
    with pytest.raises(SystemExit):
        logger.save()
    assert (path.read_text() == before) == (recovery is not None)


class Listing(Logger):
    name, version = "mine", "1"

    def __init__(self, rows):
        self.rows = rows

    def log_metrics(self, metrics, step=None):
        self.rows += [(name, step) for name in metrics if name != "epoch"]

    def log_hyperparams(self, *_):
        pass


def test_a_logger_of_the_users_own_gets_each_step_once():
    fit(Net(), logger=Listing(expected := []), recovery=None)
    rows = []
    with_two_breaks(lambda breaks_at: fit(Net(breaks_at=breaks_at), logger=Listing(rows), recovery=SELDOM))
    assert rows == expected


def logs_to_services(api, breaks_at):
    loggers = [make_wandb(), MLFlowLogger(tracking_uri="file:./mlruns")]
    if api == "trainer":
        fit(Net(breaks_at=breaks_at, extra={"log_dir": str(breaks_at)}), logger=loggers, recovery=SELDOM)
    else:
        fabric_loop(L.Fabric(accelerator="cpu", loggers=loggers), breaks_at)


def fabric_loop(fabric, breaks_at):
    fabric.launch()
    net, mean = Net().layers, torchmetrics.MeanMetric()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    loader = ResumableLoader(fabric.setup_dataloaders(DataLoader(DATA, 2 // fabric.world_size)))
    state = {"model": model, "optimizer": optimizer, "loader": loader, "mean": mean, "step": 0}
    recover(fabric, state, "ckpts", **SELDOM)
    for _ in range(loader.epoch, 2):
        for x in loader:
            if state["step"] == breaks_at:
                raise Broken
            fabric.backward(loss := model(x).pow(2).mean())
            optimizer.step(), optimizer.zero_grad(), mean.update(loss.detach())
            fabric.log_dict({"loss_step": loss, "mean": mean.compute()}, state["step"])
            state["step"] += 1
    for logger in fabric.loggers:
        logger.finalize("success")


@pytest.mark.skipif(not (find_spec("wandb") and find_spec("mlflow")), reason="needs wandb and mlflow")
@pytest.mark.parametrize("api", ["trainer", "fabric"])
@pytest.mark.sampled
def test_wandb_and_mlflow_get_one_run_with_each_step_once(api, tmp_path):
    for breaks_at in (6, None):
        job = jobs.run(logs_to_services, world=1, folder=tmp_path, env=OFFLINE, api=api, breaks_at=breaks_at)
    job.finished()
    (values,) = experiments.logged_values(tmp_path).values()
    assert [step for name, step, _ in values if name == "loss_step"] == list(range(16))
    files = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len(files) == 2 and len({path.name for path in files}) == 1
    # wandb writes each value to the history and to the summary. The second attempt trains steps 4 to 15.
    assert [path.read_bytes().count(b"loss_step") for path in files] == [2 * 6, 2 * 10]


def guarded_fabric_loop(breaks_at):
    loggers = [CSVLogger("csv"), TensorBoardLogger("tb")]
    fabric_loop(
        L.Fabric(strategy=guard(make_strategy("fabric"), logger=loggers), loggers=loggers, **hardware()), breaks_at
    )


def test_a_guarded_fabric_has_one_run_and_each_ranks_metric_and_show_finds_every_attempt(tmp_path):
    expected = experiments.logged_values(jobs.run(guarded_fabric_loop, breaks_at=None).finished().folder)
    for breaks_at in (6, 11, None):
        job = jobs.run(guarded_fabric_loop, folder=tmp_path, breaks_at=breaks_at)
    assert job.codes == [0, 0] and experiments.logged_values(tmp_path) == expected, job.gist
    assert os.listdir("csv/lightning_logs") in (["version_0", "collguard"], ["collguard", "version_0"])
    shown = subprocess.run(
        [sys.executable, "-m", "lightning_collguard", "show", "ckpts"], capture_output=True, text=True
    )
    assert "3 attempts" in shown.stdout, shown


class CollectsFromItsStart(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.outputs = []

    def on_train_batch_end(self, outputs, *_):
        self.outputs.append(outputs["loss"])


def test_an_attribute_that_cannot_be_restored_is_named_once(capfd):
    with pytest.raises(Broken):
        fit(CollectsFromItsStart(breaks_at=5))
    fit(CollectsFromItsStart())
    assert capfd.readouterr().err.count("CollectsFromItsStart.outputs had changed in training") == 1


class CountsEpochs(Net):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.history = []

    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["betas"] = (0.5, 0.9 if self.global_step else 0.8)

    def on_train_epoch_start(self):
        self.history.append(self.current_epoch)
        self.losses = []
        self.trainer.save_checkpoint(f"start-{self.current_epoch}.ckpt")

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = list(self.history)

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint.pop("history")


def test_exact_resume_alone_repeats_the_epochs_start_and_undoes_only_that():
    saver = ModelCheckpoint("own", every_n_train_steps=11)
    fit(unbroken := CountsEpochs(), recovery=None, callbacks=[ExactResume(), saver])
    trainer = fit(model := CountsEpochs(), recovery=None, callbacks=[ExactResume()], ckpt_path=saver.best_model_path)
    assert model.history == [0, 1] and model.losses[:2] == unbroken.losses[:2]
    assert trainer.optimizers[0].param_groups[0]["betas"] == (0.5, 0.9)
    assert torch.load("start-1.ckpt", weights_only=False)["global_step"] == 8


class OneCycle(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("breaks_at", [8, 11])
@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_that_are_made_to_count_the_steps_are_resumed(breaks_at, workers):
    def script(folder, recovery=(), **settings):
        loader = DataLoader(DATA, 2, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
        fit(model := OneCycle(**settings), loader, recovery=recovery, callbacks=[ModelCheckpoint(folder)], max_epochs=3)
        economy.stop_workers([loader])
        return model.weights(), model.trained[0]

    with pytest.raises(Broken):
        script("own", breaks_at=breaks_at)
    assert script("own") == (script("unbroken", None)[0], breaks_at)
    assert names_in("ckpts")[-1] == "step-00000024-final.ckpt"


class Configured(Net):
    def __init__(self, rate: float = 0.05):
        super().__init__(rate, breaks_at=int(os.environ.get("BREAKS_AT", -2)))

    def train_dataloader(self):
        return DataLoader(DATA, 2)


def test_lightning_cli_resumes_and_a_refused_job_leaves_its_config_alone(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def script(*more):
        defaults = {"callbacks": [Recovery("ckpts")], "max_epochs": 1, "enable_progress_bar": False}
        return LightningCLI(Configured, args=["fit", *more], trainer_defaults=defaults, seed_everything_default=0)

    monkeypatch.setenv("BREAKS_AT", "5")
    with pytest.raises(Broken):
        script()
    monkeypatch.delenv("BREAKS_AT")
    config = Path("lightning_logs/version_0/config.yaml").read_text()
    with pytest.raises(RuntimeError, match="holds another run"):
        script("--model.rate=0.5")
    assert script().model.trained[0] > 0 and Path("lightning_logs/version_0/config.yaml").read_text() == config


@pytest.mark.parametrize("where", ["centre", "table", "layers.unsaved", "gate.temperature"])
def test_other_state_that_is_lost_is_named(where, capfd):
    def script(**settings):
        model = Net(**settings)
        model.centre, model.table, model.gate = torch.zeros(2), {"weight": 0.0}, Gate()
        model.layers.register_buffer("unsaved", torch.zeros(2), persistent=False)
        model.before_step = {
            "centre": lambda _: model.centre.add_(1),
            "table": lambda step: model.table.update(weight=step),
            "layers.unsaved": lambda _: model.layers.unsaved.add_(1),
            "gate.temperature": lambda step: setattr(model.gate, "temperature", step),
        }[where]
        fit(model)

    with pytest.raises(Broken):
        script(breaks_at=5)
    script()
    assert f"note: Net.{where} had changed in training" in capfd.readouterr().err


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0


def test_a_finished_fit_leaves_the_script_what_it_left_it_before():
    def script():
        export = LambdaCallback(on_train_end=lambda _, module: module.layers[0].bias.data.add_(torch.rand(())))
        trainer = fit(model := Net(), callbacks=[export], validates=True, max_steps=13)
        return len(model.trained), model.weights(), trainer.callback_metrics, trainer.current_epoch

    first, again = script(), script()
    assert (first[0], again[0]) == (13, 0) and first[1:] == again[1:]


class Data(L.LightningDataModule):
    def __init__(self, workers):
        super().__init__()
        loaders = pytest.importorskip("torchdata.stateful_dataloader")
        self.loader = loaders.StatefulDataLoader(DATA, 2, shuffle=True, num_workers=workers)
        self.validation = loaders.StatefulDataLoader(DATA[:4], 2)

    def train_dataloader(self):
        return self.loader

    def val_dataloader(self):
        return self.validation

    def state_dict(self):
        return {"train": self.loader.state_dict(), "validation": self.validation.state_dict()}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["train"])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("breaks_at", [None, 5, 8, 11])
def test_a_datamodule_may_keep_its_loaders_state(workers, breaks_at):
    def script(recovery=(), breaks_at=None):
        make_trainer(recovery, max_epochs=3, num_sanity_val_steps=0).fit(
            model := Net(breaks_at=breaks_at), Data(workers)
        )
        return model.weights()

    if breaks_at:
        with pytest.raises(Broken):
            script(breaks_at=breaks_at)
    assert script() == script(None)


def test_a_spent_max_time_is_named_and_can_be_raised(capfd):
    def script(hours):
        timer, model = Timer(timedelta(hours=hours)), Net()
        model.before_step = lambda step: step == 4 and setattr(timer, "_offset", 3600)
        fit(model, callbacks=[timer])
        return model

    assert len(script(1).trained) == 5 and script(1).trained == []
    said = capfd.readouterr().err
    assert "used up its max_time" in said and "stopped early" not in said
    assert script(2).weights() == fit(Net(), recovery=None).lightning_module.weights()


def stopped_in_test():
    trainer = fit(model := Net())
    model.before_step = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    trainer.test(model, DataLoader(DATA, 2))


def test_sigterm_in_a_test_exits_as_a_stop_does():
    job = jobs.run(stopped_in_test, world=1)
    assert job.codes == [85] and "before the evaluation has its results" in job.output
