"""Loaders of every kind over numbered samples, so that a test can tell which ones a run saw."""

import importlib.util
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader

from harness import economy

SIZE = 22


def rank_and_world():
    """Not from ``WORLD_SIZE``, which a Trainer deletes as it ends."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("JOB_WORLD", 1))


class Numbers(data.Dataset):
    def __init__(self, size=SIZE, noise=False):
        self.size, self.noise, self.loaded = size, noise, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = (torch.rand(()).item() + random.random() + np.random.rand()) / 4 if self.noise else 0.0
        return torch.tensor([index + noise])


class Stream(data.IterableDataset):
    """``shares``: how many samples each worker has."""

    def __init__(self, shares=(SIZE,), shuffle=False):
        self.shares, self.shuffle = shares, shuffle

    def __iter__(self):
        info = data.get_worker_info()
        for worker in [info.id] if info else range(len(self.shares)):
            numbers = [1000 * rank_and_world()[0] + 100 * worker + index for index in range(self.shares[worker])]
            if self.shuffle:
                random.shuffle(numbers)
            yield from (torch.tensor([float(number)]) for number in numbers)


class SizedStream(Stream):
    def __len__(self):
        return sum(self.shares)


class CountsEpochs(Stream):
    def __init__(self):
        super().__init__()
        self.epoch = -1

    def __iter__(self):
        self.epoch += 1
        return (sample + 50 * self.epoch for sample in super().__iter__())


class StatefulStream(data.IterableDataset):
    def __init__(self, size=SIZE):
        self.size, self.at, self.made = size, 0, 0

    def __iter__(self):
        info = data.get_worker_info()
        while self.at < self.size:
            self.at += 1
            self.made += 1
            yield torch.tensor([1000.0 * rank_and_world()[0] + 100 * (info.id if info else 0) + self.at])
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Buckets(data.Sampler):
    """Batches of uneven sizes, shuffled lazily by a generator of its own."""

    def __init__(self):
        self.rng = np.random.default_rng(rank_and_world()[0])

    def __len__(self):
        return 6

    def __iter__(self):
        for bucket in self.rng.permutation(6):
            yield (bucket * 3 + self.rng.permutation(3)[: 1 + bucket % 3]).tolist()


class HidesItsSampler(data.Sampler):
    """Keeps Lightning from calling ``set_epoch`` on the sampler inside it."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        return iter(self.inner)


class OwnLoader:
    """Goes on from its state after a load, and otherwise starts a new epoch."""

    def __init__(self):
        self.round, self.at, self.resumed = -1, 0, False

    def __iter__(self):
        if not self.resumed:
            self.round, self.at = self.round + 1, 0
        self.resumed = False
        while self.at < 6:
            self.at += 1
            yield torch.tensor([[1000.0 * rank_and_world()[0] + 10 * self.round + self.at]])

    def state_dict(self):
        return {"round": self.round, "at": self.at}

    def load_state_dict(self, state):
        self.round, self.at, self.resumed = state["round"], state["at"], True


class SizedOwnLoader(OwnLoader):
    def __len__(self):
        return 6


def stateful(dataset, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, **{"batch_size": 4, **settings})


def distributed(dataset):
    rank, world = rank_and_world()
    return data.DistributedSampler(dataset, world, rank)


def streaming(**settings):
    import litdata
    from litdata.streaming import Cache

    economy.keep_frozen(litdata.streaming.dataloader)
    folder = Path(tempfile.gettempdir()) / f"collguard-tests-litdata-{os.getuid()}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            cache = Cache(f"{scratch}/data", chunk_size=6)
            for index in range(24):
                cache[index] = torch.tensor([float(index)])
            cache.done()
            cache.merge()
            if not folder.exists():
                os.rename(f"{scratch}/data", folder)
    return litdata.StreamingDataLoader(litdata.StreamingDataset(str(folder), shuffle=True), batch_size=4, **settings)


def seeded():
    return torch.Generator().manual_seed(5)


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
LOADERS = {
    "sequential": lambda: DataLoader(Numbers(), 4),
    "shuffled": lambda: DataLoader(Numbers(), 4, shuffle=True),
    "shuffled, drop_last": lambda: DataLoader(Numbers(), 4, shuffle=True, drop_last=True),
    "shuffled by a generator": lambda: DataLoader(Numbers(), 4, shuffle=True, generator=seeded()),
    "shuffled, workers": lambda: DataLoader(Numbers(), 4, shuffle=True, num_workers=2),
    "shuffled, persistent": lambda: DataLoader(Numbers(), 4, shuffle=True, **PERSISTENT),
    "generator, persistent": lambda: DataLoader(Numbers(), 4, shuffle=True, generator=seeded(), **PERSISTENT),
    "distributed": lambda: DataLoader(Numbers(), 4, sampler=distributed(Numbers())),
    "distributed, workers": lambda: DataLoader(Numbers(), 4, sampler=distributed(Numbers()), num_workers=1),
    "weighted": lambda: DataLoader(Numbers(), 4, sampler=data.WeightedRandomSampler(range(1, SIZE + 1), SIZE)),
    "random split": lambda: DataLoader(data.random_split(Numbers(30), [SIZE, 8])[0], 4, shuffle=True),
    "batch sampler": lambda: DataLoader(Numbers(), batch_sampler=Buckets()),
    "batch sampler, workers": lambda: DataLoader(Numbers(), batch_sampler=Buckets(), num_workers=1),
    "batch_size=None": lambda: DataLoader(Numbers(6), batch_size=None, shuffle=True),
    "augmented": lambda: DataLoader(Numbers(noise=True), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(shuffle=True), 4),
    "sized stream": lambda: DataLoader(SizedStream(shuffle=True), 4),
    "stream that counts epochs": lambda: DataLoader(CountsEpochs(), 4),
    "uneven stream": lambda: DataLoader(Stream((3, 14, 6), shuffle=True), 4, num_workers=3),
    "stream, persistent": lambda: DataLoader(Stream((13, 6)), 4, **PERSISTENT),
    "any iterable": lambda: frozenset(range(6)),
    "stateful": lambda: stateful(Numbers()),
    "stateful, shuffled": lambda: stateful(Numbers(), shuffle=True),
    "stateful, shuffled, workers": lambda: stateful(Numbers(), shuffle=True, num_workers=2),
    "stateful, distributed, persistent": lambda: stateful(Numbers(), sampler=distributed(Numbers()), **PERSISTENT),
    "stateful stream": lambda: stateful(StatefulStream()),
    "stateful stream, workers": lambda: stateful(StatefulStream(10), num_workers=2),
    "own state": OwnLoader,
    "own state, sized": SizedOwnLoader,
    "litdata": streaming,
    "litdata, workers": lambda: streaming(num_workers=2),
    "cycle": lambda: [DataLoader(Numbers(), 4, shuffle=True), DataLoader(Numbers(9), 4, shuffle=True)],
    "cycle of streams": lambda: {"a": DataLoader(Stream((7,), shuffle=True), 4), "b": stateful(StatefulStream())},
    "min_size": lambda: CombinedLoader([DataLoader(Stream((40,)), 4), DataLoader(Numbers(), 4, shuffle=True)]),
    "max_size": lambda: CombinedLoader([DataLoader(Numbers(7), 4, shuffle=True), SizedOwnLoader()], "max_size"),
}


def needs(loader):
    """Skip the test if the loader of this name needs a package that is not installed."""
    for word, package in (("stateful", "torchdata"), ("streams", "torchdata"), ("litdata", "litdata")):
        if word in loader and importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")


def tell_epoch(loader, epoch):
    """Do what users do before each epoch, for a dataset that is marked ``wants_epoch``."""
    if getattr(getattr(loader, "dataset", None), "wants_epoch", False):
        loader.dataset.set_epoch(epoch)


def values(batch):
    if isinstance(batch, dict | list | tuple):
        return [value for part in (batch.values() if isinstance(batch, dict) else batch) for value in values(part)]
    return [] if batch is None else torch.as_tensor(batch).flatten().float().tolist()
