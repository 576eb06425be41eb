"""A Trainer run that saves at chosen moments, and the comparison of a resumed run with it."""

import random
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import Checkpoint
from torch.utils.data import DataLoader

from harness import economy
from harness.data import LOADERS, Numbers, tell_epoch, values
from lightning_collguard import ExactResume, ResumableLoader, full_state_dict


class Model(L.LightningModule):
    def __init__(self, loader, validation_workers=False, sharded=False):
        super().__init__()
        self.make_loader, self.seen = LOADERS.get(loader, loader), []
        self.validation_workers, self.sharded = validation_workers, sharded
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))

    def configure_model(self):
        if self.sharded:
            torch.distributed.fsdp.fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.7, threshold=0.99)
        return [optimizer], [
            {"scheduler": schedulers.StepLR(optimizer, 2, 0.9), "interval": "step"},
            {"scheduler": schedulers.StepLR(optimizer, 1, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "checked", "strict": False},
        ]

    def train_dataloader(self):
        return self.make_loader()

    def val_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True} if self.validation_workers else {}
        return DataLoader(Numbers(2), 2, **workers)

    def training_step(self, batch, index):
        samples = values(batch)
        self.seen.append((self.current_epoch, index, self.global_step, samples))
        inputs = torch.tensor(samples, device=self.device).sin().view(-1, 1)
        return (self.net(inputs) - random.random() - np.random.rand()).pow(2).mean()

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.seen.append(("validation", self.global_step))
        self.log("checked", self.net(batch).pow(2).mean(), sync_dist=True)

    def on_train_epoch_start(self):
        torch.rand(1)
        tell_epoch(self.trainer.train_dataloader, self.current_epoch)


class Saver(Checkpoint):
    """Saves in ``hooks``, last among the callbacks as ``ModelCheckpoint`` does."""

    def __init__(self, folder, hooks):
        self.folder, self.hooks, self.saved = Path(folder), hooks, {}

    def save(self, hook, trainer):
        accumulating = trainer.fit_loop._should_accumulate() and hook != "epoch_end"
        if (
            hook in self.hooks
            and not trainer.sanity_checking
            and not (accumulating and "accumulating" not in self.hooks)
        ):
            path = self.folder / f"{len(self.saved)}-{hook}-{trainer.global_step}.ckpt"
            trainer.save_checkpoint(path)
            self.saved[path] = len(trainer.lightning_module.seen)

    def on_train_epoch_start(self, trainer, *_):
        self.save("epoch_start", trainer)

    def on_train_batch_start(self, trainer, *_):
        self.save("batch_start", trainer)

    def on_train_batch_end(self, trainer, *_):
        self.save("batch_end", trainer)

    def on_validation_end(self, trainer, *_):
        self.save("validation_end", trainer)

    def on_train_epoch_end(self, trainer, *_):
        self.save("epoch_end", trainer)


class Run:
    def __init__(
        self,
        loader,
        folder=None,
        hooks=(),
        *,
        checkpoint=None,
        resume=(False,),
        callbacks=(),
        model=None,
        seed_batches=False,
        seed=7,
        **settings,
    ):
        """``resume``: ``replay`` for each ``ExactResume`` to add."""
        economy.prepare()
        L.seed_everything(seed, verbose=False)
        self.model, self.saver = Model(loader, **(model or {})), Saver(folder or ".", hooks)
        if torch.distributed.is_initialized():
            torch.manual_seed(torch.distributed.get_rank())
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        defaults = {"max_epochs": 3, "accelerator": "cpu", "use_distributed_sampler": False, **quiet}
        callbacks = [
            *(ExactResume(replay=replay, seed_batches=seed_batches) for replay in resume),
            self.saver,
            *callbacks,
        ]
        self.trainer = L.Trainer(callbacks=callbacks, **{**defaults, **settings})
        try:
            self.trainer.fit(self.model, ckpt_path=checkpoint)
        finally:
            for loop in (self.trainer.fit_loop, self.trainer.fit_loop.epoch_loop.val_loop):
                economy.stop_workers(getattr(loop._combined_loader, "flattened", ()))
        self.seen, self.saved = self.model.seen, self.saver.saved
        self.weights = [tensor.tolist() for tensor in full_state_dict(self.model, rank0_only=False).values()]

    def continues(self, whole, at):
        """Assert that this run is the rest of ``whole``, from its record ``at``."""
        assert self.seen == whole.seen[at:], (self.seen, whole.seen[at:])
        assert self.weights == whole.weights, "the weights differ"
        assert (
            self.trainer.fit_loop.epoch_loop._batches_that_stepped
            == whole.trainer.fit_loop.epoch_loop._batches_that_stepped
        )


class Loop:
    """A hand-written Fabric loop over a ``ResumableLoader``, which draws random numbers wherever a program might.

    ``saves``: among ``"batch"``, ``"epoch"`` and ``"start"``. ``stop``: the step after which it breaks, and saves.
    """

    def __init__(self, loader, folder=".", saves=(), *, checkpoint=None, stop=None, epochs=3, fabric=None, **options):
        economy.prepare()
        L.seed_everything(7, verbose=False)
        self.fabric = fabric = fabric or L.Fabric(accelerator="cpu", devices=1)
        self.folder, self.seen, self.saved = Path(folder), [], {}
        net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.model = fabric.setup_module(net)
        self.optimizer = fabric.setup_optimizers(torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5))
        self.source = LOADERS.get(loader, loader)()
        self.loader = ResumableLoader(self.set_up(self.source), **options)
        torch.manual_seed(fabric.global_rank)
        self.state = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader, "step": 0}
        if checkpoint:
            fabric.load(checkpoint, self.state)
            draw()
        try:
            self.train(saves, stop, epochs)
        finally:
            economy.stop_workers([self.source, getattr(self.loader.loader, "_dataloader", None)])
        self.weights = [tensor.tolist() for tensor in full_state_dict(net, rank0_only=False).values()]

    def set_up(self, loader):
        return self.fabric.setup_dataloaders(loader) if isinstance(loader, DataLoader) else loader

    def train(self, saves, stop, epochs):
        self.save("start", saves)
        for epoch in range(self.loader.epoch, epochs):
            draw()
            tell_epoch(self.source, epoch)
            for batch in self.loader:
                self.step(epoch, batch)
                self.save("batch", saves)
                if self.state["step"] == stop:
                    break
            if self.state["step"] == stop:
                draw()
                self.save("stop", ["stop"])
                return
            self.seen.append(("validation", epoch, draw()))
            self.save("epoch", saves)

    def step(self, epoch, batch):
        samples = values(batch)
        self.seen.append((epoch, self.state["step"], samples))
        inputs = torch.tensor(samples, device=self.fabric.device).sin().view(-1, 1)
        self.fabric.backward((self.model(inputs) - draw()).pow(2).mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["step"] += 1

    def save(self, where, saves):
        if where in saves:
            path = self.folder / f"{len(self.saved)}-{where}-{self.state['step']}.ckpt"
            self.fabric.save(path, self.state)
            self.saved[path] = len(self.seen)

    def continues(self, whole, at):
        """Assert that this run is the rest of ``whole``, from its record ``at``."""
        assert self.seen == whole.seen[at:], (self.seen, whole.seen[at:])
        assert self.weights == whole.weights, "the weights differ"


def draw():
    """Draw from each global generator."""
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 3
