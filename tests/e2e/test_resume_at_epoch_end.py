"""A resume from an epoch's last batch runs the epoch's end, with the epoch's outputs, and hides no error."""

import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from harness.data import Numbers
from lightning_collguard import ExactResume

pytestmark = pytest.mark.filterwarnings("ignore")


class Averages(L.LightningModule):
    """Collects its outputs as Lightning's documentation shows, and gives their mean to a plateau scheduler."""

    def __init__(self):
        super().__init__()
        self.net, self.outputs = torch.nn.Linear(1, 1), []

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.001)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean"}}

    def training_step(self, batch, index):
        loss = self.net(batch).pow(2).mean()
        self.outputs.append(loss.detach())
        return loss

    def validation_step(self, batch, index):
        pass

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.outputs).mean())
        self.outputs.clear()


def fit(callbacks, checkpoint=None, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = L.Trainer(
        callbacks=[ExactResume(), *callbacks],
        max_epochs=2,
        accelerator="cpu",
        enable_checkpointing=saves,
        **quiet,
        **settings,
    )
    trainer.fit(Averages(), DataLoader(Numbers(4), 2), DataLoader(Numbers(2), 2), ckpt_path=checkpoint)
    return trainer


@pytest.fixture(scope="module")
def last_batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    at_epoch_end = [ModelCheckpoint(folder), ModelCheckpoint(folder, monitor="mean")]  # so that their saves are due
    fit([ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1), *at_epoch_end])
    return folder / "step=2.ckpt"


def test_the_epochs_end_gets_the_outputs_from_before_the_resume(last_batch, tmp_path, capfd):
    counts = []
    counter = LambdaCallback(on_train_epoch_end=lambda _, module: counts.append(len(module.outputs)))
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor="mean", save_top_k=-1)
    trainer = fit([counter, EarlyStopping("mean"), saver], last_batch)
    assert (counts, trainer.global_step, trainer.current_epoch) == ([2, 2], 4, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["epoch=0.ckpt", "epoch=1.ckpt"]
    assert "collguard: warning" not in (said := capfd.readouterr().err) and "collguard: note" not in said


def test_a_hook_can_pickle_the_module(last_batch):
    copies = []
    fit([LambdaCallback(on_train_epoch_end=lambda _, module: copies.append(pickle.dumps(module)))], last_batch)
    assert b"collguard" not in copies[0] and isinstance(pickle.loads(copies[0]), Averages)


@pytest.mark.parametrize(
    "error", [OSError("upload failed"), IndexError("list index out of range"), ZeroDivisionError()], ids=repr
)
def test_an_error_of_a_hook_is_raised(last_batch, error, capfd):
    def fail(trainer, _):
        if trainer.current_epoch == 0:
            raise error

    with pytest.raises(type(error)) as caught:
        fit([LambdaCallback(on_train_epoch_end=fail)], last_batch)
    assert caught.value is error and "has run no batch since the resume" in capfd.readouterr().err


@pytest.mark.parametrize("error", [OSError("No space left on device"), IndexError("list index out of range")], ids=repr)
def test_a_failed_save_is_raised(last_batch, error, tmp_path):
    class FailsOnce(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] == 2:
                raise error

    with pytest.raises(type(error)):
        fit([ModelCheckpoint(tmp_path)], last_batch, plugins=[FailsOnce()])


def test_an_empty_reduction_in_a_later_epoch_is_raised(last_batch):
    with pytest.raises(IndexError):
        fit([LambdaCallback(on_train_epoch_end=lambda *_: [][0])], last_batch)
