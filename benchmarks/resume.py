"""What a resume costs: ``python benchmarks/resume.py [skips] [libraries] [step]``, by default all three.

``skips``: the time to the first batch after ``fast_forward``, beside the alternatives.
``libraries``: the same for ``ResumableLoader`` over each data library, beside that library's own resume.
``step``: what ``ExactResume`` adds to an empty training step.
"""

import contextlib
import copy
import gc
import io
import logging
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, repeat

import lightning as L
import numpy as np
import torch
from _shared import show, spread
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from harness import pipelines
from lightning_collguard import ExactResume, ResumableLoader, fast_forward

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
    from accelerate import skip_first_batches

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


def skips():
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


SAMPLES, FILES, LIBRARY_BATCH = 48_000, 16, 16


def library_loaders(folder):
    """Write the samples in each library's format. Return, by name, our loader and the one with the library's resume."""
    import litdata
    import webdataset

    datasets = pipelines.import_datasets()
    cache = litdata.streaming.Cache(f"{folder}/lit", chunk_size=SAMPLES // FILES)
    for number, ids in enumerate(np.arange(SAMPLES).reshape(FILES, -1).tolist()):
        datasets.Dataset.from_dict({"x": ids}).to_parquet(f"{folder}/{number}.parquet")
        with webdataset.TarWriter(f"{folder}/{number}.tar") as tar:
            for sample in ids:
                tar.write({"__key__": str(sample), "cls": sample})
                cache[sample] = sample
    cache.done()
    cache.merge()

    def hf():
        files = [f"{folder}/{number}.parquet" for number in range(FILES)]
        return datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)

    def web():
        files = [f"{folder}/{number}.tar" for number in range(FILES)]
        stream = webdataset.WebDataset(files, shardshuffle=FILES, detshuffle=True, seed=0)
        return stream.compose(webdataset.detshuffle(1000)).decode().to_tuple("cls")

    def lit():
        stream = litdata.StreamingDataset(f"{folder}/lit", shuffle=True)
        return litdata.StreamingDataLoader(stream, batch_size=LIBRARY_BATCH, num_workers=2)

    def loaders(dataset, ours=DataLoader, **settings):
        return [
            lambda cls=cls: cls(dataset(), LIBRARY_BATCH, num_workers=2, **settings)
            for cls in (ours, StatefulDataLoader)
        ]

    return {
        "torchdata, shuffled": loaders(lambda: range(SAMPLES), StatefulDataLoader, shuffle=True),
        "datasets, in order": loaders(hf),
        "datasets, shuffled": loaders(lambda: hf().shuffle(seed=0, buffer_size=1000)),
        "webdataset, detshuffle": loaders(web),
        "litdata": (lit, lit),
    }


def time_resumes(make, positions, repeats=2):
    """Return, for each position, the best time to the first batch after a resume, and whether that batch was right."""
    loader, saved = make(), {}
    for number, batch in enumerate(islice(loader, max(positions) + 1)):
        if number in positions:
            saved[number] = (saved[number], repr(batch))
        if number + 1 in positions:
            saved[number + 1] = copy.deepcopy(loader.state_dict())
    cells = []
    for state, expected in saved.values():
        times = []
        for _ in range(repeats):
            loader = make()
            with contextlib.redirect_stderr(io.StringIO()):
                started = time.perf_counter()
                loader.load_state_dict(copy.deepcopy(state))
                batches = iter(loader)
                first = next(batches)
                times.append(time.perf_counter() - started)
            del batches
        cells.append(f"{min(times):.2f}{'' if repr(first) == expected else ', wrong batch'}")
    return cells


def libraries(positions=(250, 2_500)):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, (ours, own) in library_loaders(folder).items():
            cells = [time_resumes(lambda ours=ours: ResumableLoader(ours()), positions)]
            try:
                cells.append(time_resumes(own, positions))
            except LookupError as error:  # datasets cannot load a worker's state of a shuffled stream
                cells.append([type(error).__name__] * len(positions))
            gc.collect()  # or the next loader's forked workers collect the iterator that failed, with a traceback
            rows += [[name, f"{position:,}", *pair] for position, *pair in zip(positions, *cells, strict=True)]
    show(["loader", "batches", "ResumableLoader, s", "the library's own resume, s"], rows)


class TakesTurns(L.LightningModule):
    """An empty step. Two Trainers on two threads run stretches of steps in turn, so that both meet the same machine."""

    STRETCH, WARM_UP = 50, 10

    def __init__(self, own_turn, other_turn):
        super().__init__()
        self.layer, self.own_turn, self.other_turn, self.times = torch.nn.Linear(4, 1), own_turn, other_turn, []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def training_step(self, batch, index):
        if index % self.STRETCH == self.WARM_UP:
            self.started = time.thread_time()
        elif index % self.STRETCH == 0:
            if index:
                self.times.append((time.thread_time() - self.started) / (self.STRETCH - self.WARM_UP))
            self.other_turn.release()
            self.own_turn.acquire(timeout=60)
        return self.layer(batch).sum()


class Endless(IterableDataset):
    def __iter__(self):
        return repeat(torch.ones(4))


def step_ratios(make_loader, callbacks, stretches=100):
    """Return the CPU time of a step without ``callbacks``, and what they add in each pair of stretches, in percent."""

    def fit(model, callbacks):
        model.own_turn.acquire()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        steps = stretches * model.STRETCH + 1
        trainer = L.Trainer(
            accelerator="cpu", callbacks=callbacks, max_steps=steps, enable_model_summary=False, **quiet
        )
        trainer.fit(model, make_loader())
        model.other_turn.release()

    turns = threading.Semaphore(1), threading.Semaphore(0)
    bare, measured = TakesTurns(*turns), TakesTurns(*turns[::-1])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fit, (bare, measured), ([], callbacks)))
    return np.median(bare.times), [100 * (b / a - 1) for a, b in zip(bare.times, measured.times, strict=True)]


def step():
    samples = [torch.ones(4)] * 10_000
    cases = {
        "nothing, on a stream": (lambda: DataLoader(Endless()), []),
        "ExactResume, on a stream": (lambda: DataLoader(Endless()), [ExactResume()]),
        "ExactResume, map-style": (lambda: DataLoader(samples, shuffle=True), [ExactResume()]),
        "seed_batches, map-style, no workers": (lambda: DataLoader(samples), [ExactResume(seed_batches=True)]),
    }
    rows = []
    for name, case in cases.items():
        seconds, added = step_ratios(*case)
        rows.append([name, f"{seconds * 1000:.2f}", spread(added, "{:+.1f}")])
    show(["added", "bare step, ms", "cost in % (quartiles)"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    parts = {"skips": skips, "libraries": libraries, "step": step}
    for part in sys.argv[1:] or parts:
        if part not in parts:
            sys.exit(f"There is no part {part!r}. Choose from {', '.join(parts)}.")
        parts[part]()
