"""The data libraries that people train on, over numbered samples in local files."""

import importlib.util
import os
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from harness import economy
from harness.data import Numbers, StatefulStream, Stream, rank_and_world

SHARDS = (9, 9, 5, 5)
"""Samples in each file. Two ranks that take every other file get the same number, and their two workers do not."""


def folder_of(name, write):
    """Return a folder that ``write`` has filled, once for all tests and ranks."""
    folder = Path(tempfile.gettempdir()) / f"collguard-tests-{name}-{os.getuid()}"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            os.mkdir(f"{scratch}/data")
            write(f"{scratch}/data")
            if not folder.exists():
                os.rename(f"{scratch}/data", folder)
    return folder


def shards():
    return [[100.0 * shard + index for index in range(size)] for shard, size in enumerate(SHARDS)]


def noise():
    return (torch.rand(()).item() + random.random() + np.random.rand()) / 4


def import_datasets():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=f"{tempfile.gettempdir()}/collguard-tests-hf-{os.getuid()}")
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # it would sleep for 5 s after each shuffled pass
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    economy.prepare()
    return datasets


def parquet_files():
    datasets = import_datasets()

    def write(folder):
        for number, samples in enumerate(shards()):
            datasets.Dataset.from_dict({"x": samples}).to_parquet(f"{folder}/{number}.parquet", batch_size=4)

    return sorted(map(str, folder_of("parquet", write).iterdir()))


def hf_stream(*, shuffle=False, augment=False, set_epoch=True, by_shard=True):
    datasets, files = import_datasets(), parquet_files()
    from datasets.distributed import split_dataset_by_node

    stream = datasets.load_dataset("parquet", data_files=files[: 4 if by_shard else 3], split="train", streaming=True)
    if not by_shard:
        stream = stream.filter(lambda row: row["x"] != 1)
    if shuffle:
        stream = stream.shuffle(seed=3, buffer_size=6)
    stream = split_dataset_by_node(stream, *rank_and_world())
    if augment:
        stream = stream.map(lambda row: {"x": row["x"] + noise()})
    stream.wants_epoch = set_epoch
    return stream


def tar_files():
    import webdataset

    def write(folder):
        for number, samples in enumerate(shards()):
            with webdataset.TarWriter(f"{folder}/{number}.tar") as tar:
                for sample in samples:
                    tar.write({"__key__": str(int(sample)), "txt": str(sample)})

    return sorted(map(str, folder_of("tar", write).iterdir()))


def web_stream(*, augment=False, resampled=False):
    import webdataset

    files = tar_files()
    if resampled:
        stages = [webdataset.ResampledShards(files, deterministic=True)]
    else:
        stages = [webdataset.SimpleShardList(files), webdataset.split_by_node, webdataset.detshuffle(seed=1)]
        stages.append(webdataset.split_by_worker)
    stream = webdataset.DataPipeline(
        *stages,
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(5, initial=3, seed=2),
        webdataset.map(lambda sample: torch.tensor([float(sample["txt"]) + (noise() if augment else 0)])),
    )
    return stream.with_epoch(10) if resampled else stream


def litdata_folder():
    import litdata
    from litdata.streaming import Cache

    def write(folder):
        cache = Cache(str(folder), chunk_size=6)
        for index in range(48):
            cache[index] = torch.tensor([float(index)])
        cache.done()
        cache.merge()

    economy.keep_frozen(litdata.streaming.dataloader)
    return str(folder_of("litdata-48", write))


def lit_stream(*, augment=False):
    import litdata

    transform = {"transform": lambda sample: sample + noise()} if augment else {}
    return litdata.StreamingDataset(litdata_folder(), shuffle=True, drop_last=True, **transform)


class OwnGenerators(Dataset):
    """Augments as albumentations does, by generators that it holds."""

    def __init__(self):
        self.transforms = [{"rng": np.random.default_rng(0)}, {"rng": random.Random(0)}]

    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.tensor([index + sum(each["rng"].random() for each in self.transforms) / 2])


def noisy_collate(samples):
    return torch.stack(samples) + noise()


def torchdata(dataset, batch_size, **settings):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, batch_size=batch_size, **settings)


def web_loader(*args, **settings):
    import webdataset

    return webdataset.WebLoader(*args, **settings)


def lit_loader(dataset, batch_size, **settings):
    import litdata

    return litdata.StreamingDataLoader(dataset, batch_size=2 * batch_size, **settings)


# Each takes `augment` and the loader's settings. The first word of a name is the package that it needs.
LIBRARIES = {
    "torch map": lambda a, **s: DataLoader(Numbers(noise=a), 4, shuffle=True, **s),
    "torch own generators": lambda a, **s: DataLoader(OwnGenerators() if a else Numbers(), 4, shuffle=True, **s),
    # Without workers it would shuffle in mid-epoch by the training's generator, which cannot be exact.
    "torch stream": lambda a, **s: DataLoader(
        Stream((13, 6), shuffle=s["num_workers"] > 0), 4, collate_fn=noisy_collate if a else None, **s
    ),
    "torchdata shuffled": lambda a, **s: torchdata(Numbers(noise=a), 4, shuffle=True, **s),
    "torchdata stream": lambda a, **s: torchdata(StatefulStream(10), 4, collate_fn=noisy_collate if a else None, **s),
    "datasets in order": lambda a, **s: DataLoader(hf_stream(augment=a), 4, **s),
    "datasets by example": lambda a, **s: DataLoader(hf_stream(augment=a, by_shard=False, set_epoch=False), 4, **s),
    "datasets shuffled": lambda a, **s: DataLoader(hf_stream(shuffle=True, augment=a), 4, **s),
    "datasets in order, torchdata": lambda a, **s: torchdata(hf_stream(augment=a, set_epoch=False), 4, **s),
    "datasets shuffled, torchdata": lambda a, **s: torchdata(hf_stream(shuffle=True, augment=a), 4, **s),
    "webdataset detshuffle": lambda a, **s: DataLoader(web_stream(augment=a), 4, **s),
    "webdataset resampled": lambda a, **s: DataLoader(web_stream(augment=a, resampled=True), 4, **s),
    "webdataset WebLoader": lambda a, **s: web_loader(web_stream(augment=a), 4, **s),
    "webdataset torchdata": lambda a, **s: torchdata(web_stream(augment=a), 4, **s),
    "litdata": lambda a, **s: lit_loader(lit_stream(augment=a), 4, **s),
}


@dataclass(frozen=True)
class Pipeline:
    """Makes a loader when it is called."""

    library: str
    workers: int = 0
    persistent: bool = False
    augment: bool = False

    def __call__(self):
        persistent = self.persistent and self.workers > 0
        return LIBRARIES[self.library](self.augment, num_workers=self.workers, persistent_workers=persistent)

    def require(self):
        """Skip the test if a package is missing."""
        for package in ("torchdata", "datasets", "webdataset", "litdata"):
            if package in self.library.replace(",", "").split() and importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
        return self
