"""A Trainer resumes exactly though its hooks, its validation or its dataset share in the random state."""

import random
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset

from harness import economy
from lightning_collguard import ExactResume
from lightning_collguard.resume.rng import RngSources

pytestmark = pytest.mark.filterwarnings("ignore")


class Samples(Dataset):
    def __init__(self, size=8):
        self.values, self.rng = list(range(size)), np.random.default_rng(0)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return float(self.values[index])


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.data, self.generator = torch.nn.Linear(1, 1), self.make_data(), None

    def make_data(self):
        return Samples()

    def training_step(self, batch, index):
        self.trainer.seen[self.global_step] = (batch.tolist(), torch.rand(()).item())
        return self.layer(batch.float()[:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def train_dataloader(self):
        return DataLoader(self.data, 2, shuffle=True, generator=self.generator)


class KeepsValidationWorkers(Plain):
    def validation_step(self, batch, index):
        pass

    def val_dataloader(self):
        return DataLoader(Samples(2), 2, num_workers=1, persistent_workers=True, generator=self.generator)


class SharesAGenerator(KeepsValidationWorkers):
    def setup(self, stage):
        self.generator = torch.Generator().manual_seed(0)


class Resamples(Plain):
    def on_train_epoch_start(self):
        self.data.values = (torch.randperm(100)[:8] + self.data.rng.integers(100)).tolist()


class Shrinks(Plain):
    def on_train_epoch_start(self):
        self.data.values = list(range(8 - (self.current_epoch > 0)))


class GrowsItsBatches(Plain):
    def train_dataloader(self):
        self.batches = BatchSampler(range(8), 2, drop_last=False)
        return DataLoader(self.data, batch_sampler=self.batches)

    def on_train_epoch_start(self):
        self.batches.batch_size = 3 if self.current_epoch else 2


class Noisy(Samples):
    def __init__(self, size, noise=None):
        self.values, self.noise = list(range(size)), noise

    def __getitem__(self, index):
        self.noise = self.noise or random.Random(0)
        return index + self.noise.random()


class MakesItsGeneratorLate(Plain):
    def make_data(self):
        return Noisy(8)


class HasManyDatasets(Plain):
    def make_data(self):
        return ConcatDataset([Noisy(1, random.Random(seed)) for seed in range(40)])

    def train_dataloader(self):
        return DataLoader(self.data, 10, shuffle=True)


class HoldsFloat8(Plain):
    def setup(self, stage):
        self.register_buffer("scales", torch.zeros(4).to(torch.float8_e4m3fn), persistent=False)


class ValidatesOnASample(Plain):
    def validation_step(self, batch, index):
        self.trainer.seen[self.global_step + 0.5] = batch.tolist()

    def val_dataloader(self):
        return DataLoader(torch.randperm(100)[:2] + 100 * self.current_epoch, 2)


class MixesByItsOwnGenerator(Plain):
    def setup(self, stage):
        self.rng = np.random.default_rng(0)

    def training_step(self, batch, index):
        return super().training_step(batch * self.rng.random(), index)


class ReadsWhatItCollects(Plain):
    def setup(self, stage):
        self.sums, self.by_batch = [], {}

    def on_train_epoch_start(self):
        self.by_batch.clear()

    def training_step(self, batch, index):
        self.sums.append(batch.sum().item())
        self.by_batch[index] = 1
        return super().training_step(batch + (sum(self.sums) + len(self.by_batch)) * (self.current_epoch > 0), index)

    def on_train_epoch_end(self):
        self.sums.clear()


def fit(module, folder, checkpoint=None, callbacks=(), **settings):
    economy.prepare()
    L.seed_everything(0, verbose=False)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(callbacks=[*callbacks, ExactResume(), saver], accelerator="cpu", **quiet, **settings)
    trainer.seen = {}
    trainer.fit(module(), ckpt_path=checkpoint)
    economy.stop_workers(getattr(trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", ()))
    return trainer.seen


def reads_the_length(trainer, *_, **__):
    assert trainer.estimated_stepping_batches == 16


CASES = {
    "validation workers": (KeepsValidationWorkers, {}),
    "validation workers, reloaded": (KeepsValidationWorkers, {"reload_dataloaders_every_n_epochs": 1}),
    "validation workers, reloaded rarely": (KeepsValidationWorkers, {"reload_dataloaders_every_n_epochs": 2}),
    "a random validation set": (ValidatesOnASample, {}),
    "one that is made late": (ValidatesOnASample, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0}),
    "one that is reloaded": (ValidatesOnASample, {"reload_dataloaders_every_n_epochs": 2}),
    "the module's generator": (MixesByItsOwnGenerator, {}),
    "containers that hooks empty": (ReadsWhatItCollects, {}),
    "a shared generator": (SharesAGenerator, {}),
    "resampled": (Resamples, {}),
    "resampled and reloaded": (Resamples, {"reload_dataloaders_every_n_epochs": 1}),
    "another length": (Shrinks, {}),
    "another batch size": (GrowsItsBatches, {}),
    "a late generator": (MakesItsGeneratorLate, {}),
    "many datasets": (HasManyDatasets, {}),
    "float8": (HoldsFloat8, {}),
    "loaders made before the callback's setup": (Plain, {"callbacks": [LambdaCallback(setup=reads_the_length)]}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_resumed_again_and_again_sees_what_the_unbroken_one_does(name, tmp_path, capfd):
    module, settings = CASES[name]
    whole = fit(module, folder := tmp_path / "0", max_epochs=4, **settings)
    for step in (2, 5, 6, 10):
        checkpoint, folder = folder / f"step={step}.ckpt", tmp_path / str(step)
        rest = fit(module, folder, checkpoint, max_epochs=4, **settings)
        assert rest == {each: seen for each, seen in whole.items() if each >= step}, step
    assert "collguard: warning" not in capfd.readouterr().err


def test_a_long_list_of_datasets_hides_no_other_generator():
    shards = [Samples(1) for _ in range(250)]
    for shard in shards:
        shard.files, shard.labels, shard.classes, shard.rng = [0], [0], [0], None
    dataset = SimpleNamespace(shards=ConcatDataset(shards), transforms=[[[SimpleNamespace(rng=random.Random())]]])
    assert "0.transforms.0.0.0.rng" in RngSources(dataset).capture_own()


def test_late_generators_that_one_sample_does_not_bring_back_are_named(tmp_path, capfd):
    class HasTwo(Plain):
        def make_data(self):
            return ConcatDataset([Noisy(4), Noisy(4)])

    fit(HasTwo, tmp_path, max_epochs=1)
    fit(HasTwo, tmp_path / "resumed", tmp_path / "step=3.ckpt", max_epochs=1)
    assert "generator dataset.datasets.1.noise is made only at its first use" in capfd.readouterr().err
