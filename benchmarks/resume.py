"""Time to the first batch after a skip, for each way, beside the alternatives: ``python benchmarks/resume.py``."""

import contextlib
import gc
import io
import logging
import time
import tracemalloc
import warnings
from itertools import islice

import numpy as np
import torch
from _shared import show, spread
from accelerate import skip_first_batches
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_collguard import fast_forward

BATCH, BLOCK = 4, 2049


class Rows(Dataset):
    def __len__(self):
        return 1_000_000 * BATCH

    def __getitem__(self, index):
        return torch.full((8,), index)


class Packed(IterableDataset):
    """Fixed blocks of one long array of tokens, as in TinyLlama's packed dataset."""

    tokens = np.arange(BLOCK * 1000).astype(np.uint16)

    def __iter__(self):
        for index in range(self.start, 10**9):
            self.at = index + 1
            start = index % 1000 * BLOCK
            yield torch.from_numpy(self.tokens[start : start + BLOCK].astype(np.int64))

    start = at = 0


class PackedWithState(Packed):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = self.at = state["at"]


def replay(loader, batches):
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    return iterator


def timed(work):
    gc.collect()
    with contextlib.redirect_stderr(io.StringIO()):
        started = time.perf_counter()
        iterator = work()
        next(iterator)
        return time.perf_counter() - started


def compare(title, batches, make, stateful, baseline, repeats=5):
    """``baseline``: what the target is stated against. Each ratio is of two runs made one after the other."""
    loader = stateful()
    for _ in islice(loader, batches):
        pass
    state = loader.state_dict()

    def restored():
        fresh = stateful()
        fresh.load_state_dict(state)
        return fresh

    ways = {
        "ours": lambda: fast_forward(make() if make else restored(), batches),
        "fresh epoch": lambda: iter((make or stateful)()),
        "replay": lambda: replay((make or stateful)(), batches),
        "accelerate": lambda: iter(skip_first_batches((make or stateful)(), batches)),
        "stateful": lambda: iter(restored()),
    }
    pairs = [(timed(ways["ours"]), timed(ways[baseline])) for _ in range(repeats)]
    others = {
        name: min(b for _, b in pairs) if name == baseline else timed(way)
        for name, way in ways.items()
        if name != "ours"
    }
    ratio = [b / a for a, b in pairs] if baseline == "replay" else [a / b for a, b in pairs]
    verdict = f"{spread(ratio)} " + ("times faster than replay" if baseline == "replay" else f"of {baseline}")
    return [
        title,
        f"{batches:,}",
        f"{min(a for a, _ in pairs):.3f}",
        *(f"{seconds:.3f}" for seconds in others.values()),
        verdict,
    ]


def peak(batches):
    tracemalloc.start()
    timed(lambda: fast_forward(DataLoader(Packed(), BATCH), batches))
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{found / 1024:.0f} KiB"


def both(dataset, **settings):
    return lambda: DataLoader(dataset(), BATCH, **settings), lambda: StatefulDataLoader(dataset(), BATCH, **settings)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = []
    for scale in (1, 10):
        rows += [
            compare("has state", 2_000 * scale, None, both(PackedWithState)[1], "stateful", 21),
            compare("map-style, shuffled", 89_000 * scale, *both(Rows, shuffle=True), "fresh epoch", 9),
            compare(
                "map-style, distributed",
                89_000 * scale,
                *both(Rows, sampler=DistributedSampler(Rows(), 1, 0)),
                "fresh epoch",
                9,
            ),
            compare("stream, 2 workers", 2_000 * scale, *both(Packed, num_workers=2), "replay", 3),
            compare("stream, no workers", 2_000 * scale, *both(Packed), "replay", 9),
        ]
    header = [
        "loader",
        "batches",
        "fast_forward, s",
        "fresh epoch",
        "replay",
        "accelerate",
        "StatefulDataLoader",
        "ratio (quartiles)",
    ]
    show(header, sorted(rows, key=lambda row: row[0]))
    print(f"Peak memory of a replay: {peak(2_000)} for 2,000 batches, {peak(20_000)} for 20,000")
