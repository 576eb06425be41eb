"""A Trainer run of 16 steps that is quick enough to break and resume inside a test's own process."""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from harness import economy
from lightning_collguard import Recovery

DATA = torch.linspace(-3, 3, 64).reshape(16, 4).sin()


class Broken(Exception):
    pass


class Net(L.LightningModule):
    """It raises in the step ``breaks_at``. Only ``rate`` and ``extra`` are hyper-parameters."""

    def __init__(self, rate=0.05, width=8, decay=0.0, dropout=0.2, seed=0, extra=None, breaks_at=None):
        super().__init__()
        self.save_hyperparameters({"rate": rate, **(extra or {})})
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Dropout(dropout), nn.Linear(width, 1))
        self.decay, self.breaks_at, self._watched = decay, breaks_at, Watched()

    @property
    def trained(self):
        return self._watched.steps

    def before_step(self, step):
        pass

    def loss(self, x):
        return (self.layers(x) - x[:, :1].cos()).pow(2).mean()

    def training_step(self, x, index):
        self.before_step(self.global_step)
        if self.global_step == self.breaks_at:
            raise Broken
        self.trained.append(self.global_step)
        self.log("loss", loss := self.loss(x), on_epoch=True)
        return loss

    def validation_step(self, x, index):
        self.log("val_loss", self.loss(x))

    def test_step(self, x, index):
        self.before_step(-1)
        self.log("test_loss", self.loss(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate, weight_decay=self.decay)

    def weights(self):
        return [each.flatten().tolist() for each in self.state_dict().values()]


class Watched:
    def __init__(self):
        self.steps = []


def make_trainer(recovery=(), callbacks=(), **settings):
    """``recovery`` has that callback's arguments; ``None`` leaves it out."""
    economy.prepare()
    own = [] if recovery is None else [Recovery(**{"dirpath": "ckpts", "snapshot_every": 1, **dict(recovery)})]
    saves = any(isinstance(each, L.pytorch.callbacks.ModelCheckpoint) for each in callbacks)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 2, "log_every_n_steps": 1, "enable_checkpointing": saves, "accelerator": "cpu", **quiet}
    return L.Trainer(callbacks=[*callbacks, *own], **{**defaults, **settings})


def fit(model, loader=None, ckpt_path=None, validates=False, **settings):
    trainer = make_trainer(**settings)
    validation = DataLoader(DATA[:4], 2) if validates else None
    trainer.fit(model, loader or DataLoader(DATA, 2, shuffle=True), validation, ckpt_path=ckpt_path)
    return trainer


def names_in(folder):
    return sorted(path.name for path in Path(folder).glob("*.ckpt"))
