"""One job under torchrun, struck by seeded faults at random instants: ``python benchmarks/chaos.py [--faults 100]``.

In each attempt one rank sets a timer, whose handler runs wherever the training thread happens to be. Half of the timers
are set just before an update or a save, which few would hit otherwise. Every rank logs a checksum of its weights and
optimizer state after each step and each load, and those of an unbroken run are the reference. The ranks are forked, so
the seconds from a fault to the next step hold no imports.
"""

import argparse
import collections
import itertools
import json
import os
import random
import re
import signal
import statistics
import time
import traceback
import zlib

import lightning as L
import torch
from _shared import show
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from harness import economy, jobs
from harness.training import hardware, make_strategy, share_one_gpu
from lightning_collguard import Recovery, ResumableLoader, recover

SIGNALS = ("SIGTERM", "SIGUSR1")
FAULTS = ("raise", "SIGKILL", "hang", "extra collective")
EVERY = 20
BATCHES = 50
STEPS_PER_FAULT = 30
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Attempt:
    """One rank's log, and the fault that is drawn for this attempt."""

    def __init__(self, settings, faults):
        self.number, self.rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
        self.settings, self.steps, self.barrier = settings, 0, None
        chance = random.Random(f"{settings.seed}-{self.number}")
        self.pause = settings.pause if self.number < faults else 0
        self.kind, victim = chance.choice(SIGNALS + FAULTS), chance.randrange(settings.ranks)
        self.after = chance.randint(3, 30) if self.number < faults and victim == self.rank else None
        self.aim, self.chance = chance.choice(["any", "any", "update", "save"]), chance

    def log(self, event, **fields):
        with open(f"log-{self.rank}.jsonl", "a") as file:
            file.write(json.dumps({"attempt": self.number, "event": event, "time": time.time(), **fields}) + "\n")

    def note(self, event, step, model, optimizer):
        tensors = [*model.parameters(), *(value for state in optimizer.state.values() for value in state.values())]
        checksum = zlib.crc32(repr(optimizer.param_groups[0]["lr"]).encode())
        for tensor in tensors:
            checksum = zlib.crc32(tensor.detach().cpu().numpy().tobytes(), checksum)
        self.log(event, step=step, checksum=checksum)
        self.steps += event == "step"
        if self.aim == "any" or (self.aim == "save" and step % EVERY == 0):
            self.set_timer(0.03 + self.pause * (self.aim == "any"))

    def before_update(self):
        time.sleep(self.pause)
        if self.aim == "update":
            self.set_timer(0.001)

    def set_timer(self, longest):
        if self.after is not None and self.steps >= self.after:
            # Lightning swallows an error in one of its broadcasts, and then there is another.
            self.after = self.steps + (5 if self.kind == "raise" else 200)
            signal.signal(signal.SIGALRM, self.strike)
            signal.setitimer(signal.ITIMER_REAL, 1e-5 + self.chance.random() * longest)

    def strike(self, _, frame):
        names = [each.name for each in traceback.extract_stack(frame)]
        where = "a save" if {"save", "save_checkpoint"} & set(names) else "an update" if "adam" in names else "a step"
        self.log("fault", kind=self.kind, where=where)
        if self.kind == "raise":
            raise ValueError("a bad batch")
        if self.kind == "hang":
            time.sleep(1000)
        elif self.kind == "extra collective":
            self.barrier()
        else:
            os.kill(os.getpid(), getattr(signal, self.kind))


def intervals(settings):
    return {"every": settings.every, "snapshot_every": settings.snapshot_every}


def make_model(settings):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(32, 256), torch.nn.LayerNorm(256), torch.nn.Dropout(settings.dropout)]
    layers += [torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)]
    return torch.nn.Sequential(*layers)


def make_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def make_loader(settings):
    inputs = torch.randn(BATCHES * 8 * settings.ranks, 32, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(inputs, inputs.sin().sum(1, keepdim=True)), batch_size=8, shuffle=True)


class Module(L.LightningModule):
    def __init__(self, attempt):
        super().__init__()
        self.attempt, self.net = attempt, make_model(attempt.settings)

    def configure_optimizers(self):
        optimizer, schedule = make_optimizer(self)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch, index):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def on_train_start(self):
        self.attempt.barrier = self.trainer.strategy.barrier
        self.attempt.note("start", self.global_step, self, self.trainer.optimizers[0])

    def on_before_optimizer_step(self, optimizer):
        self.attempt.before_update()

    def on_train_batch_end(self, *_):
        self.attempt.note("step", self.global_step, self, self.trainer.optimizers[0])


def train(settings, arm, faults):
    attempt = Attempt(settings, faults)
    torch.set_num_threads(1)
    economy.prepare()
    share_one_gpu()
    strategy = make_strategy(settings.api, timeout=settings.timeout if faults else 600)
    epochs = -(-settings.faults * STEPS_PER_FAULT // BATCHES) + 1
    if settings.api == "fabric":
        fabric = L.Fabric(strategy=strategy, **hardware())
        fabric.launch()
        train_by_hand(fabric, attempt, epochs, protected=arm == "Recovery")
        return
    saver = ModelCheckpoint("ckpts", "last", every_n_train_steps=EVERY, enable_version_counter=False)
    callbacks = {"Recovery": [Recovery("ckpts", **intervals(settings))], "stock": [saver], "unbroken": []}[arm]
    trainer = L.Trainer(
        strategy=strategy,
        callbacks=callbacks,
        enable_checkpointing=arm == "stock",
        max_epochs=epochs,
        **hardware(),
        **QUIET,
    )
    last = "ckpts/last.ckpt"
    try:
        trainer.fit(Module(attempt), make_loader(settings), ckpt_path=last if os.path.exists(last) else None)
    except SystemExit as stop:  # after SIGTERM stock Lightning exits with 0, and torchrun would not restart it
        raise SystemExit(stop.code or 1) from None


def train_by_hand(fabric, attempt, epochs, protected):
    model = make_model(attempt.settings)
    optimizer, schedule = make_optimizer(model)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(make_loader(attempt.settings))
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}
    if protected:
        loader = state["loader"] = ResumableLoader(loader)
        recover(fabric, state, "ckpts", **intervals(attempt.settings))
    attempt.barrier = fabric.barrier
    attempt.note("start", state["step"], model, optimizer)
    for _ in range(loader.epoch if protected else 0, epochs):
        for inputs, targets in loader:
            fabric.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            attempt.before_update()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            state["step"] += 1
            attempt.note("step", state["step"], model, optimizer)


def run(settings, arm):
    """Return the job, and its ranks' events by attempt."""
    import chaos

    faults = 0 if arm == "unbroken" else settings.faults
    job = jobs.start(
        chaos.train,
        settings=settings,
        arm=arm,
        faults=faults,
        world=settings.ranks,
        gpu=settings.gpu,
        deadline=120 + 60 * settings.faults,
        **jobs.restarting(faults + 5, guarded=arm != "stock"),
    ).wait(may_hang=True)
    attempts = collections.defaultdict(list)
    for path in job.folder.glob("log-*.jsonl"):
        for event in map(json.loads, path.read_text().splitlines()):
            attempts[event["attempt"]].append(event)
    return job, [sorted(attempts[number], key=lambda event: event["time"]) for number in sorted(attempts)]


def summarise(job, attempts, reference):
    """Return the table's column for one job."""
    lost = []
    redone, seconds, places = {"signal": [], "fault": []}, [], collections.Counter()
    for events, following in itertools.pairwise(attempts):
        fault = next((event for event in reversed(events) if event["event"] == "fault"), None)
        first_step = next((event for event in following if event["event"] == "step"), None)
        if fault and first_step:
            reached = max(event.get("step", 0) for event in events)
            redone["signal" if fault["kind"] in SIGNALS else "fault"].append(reached - following[0]["step"])
            kept = next((each for each in events if each.get("step") == following[0]["step"]), events[0])
            lost += [max(fault["time"] - kept["time"], 0)] * (fault["kind"] not in SIGNALS)
            seconds.append(first_step["time"] - fault["time"])
            places[fault["where"]] += 1
    starts = [events[0] for events in attempts[1:]]
    last = attempts[-1][-1]
    signals, faults = redone["signal"] or [0], redone["fault"] or [0]
    return {
        "struck in": ", ".join(f"{where} {count}" for where, count in places.most_common()),
        "signals, faults": f"{len(redone['signal'])}, {len(redone['fault'])}",
        "steps redone per signal: mean, most": f"{statistics.mean(signals):.2f}, {max(signals)}",
        "steps redone per fault: mean, most": f"{statistics.mean(faults):.2f}, {max(faults)}",
        "seconds of work lost per fault: mean, most": f"{statistics.mean(lost or [0]):.1f}, {max(lost or [0]):.1f}",
        "seconds to the next step: median, most": f"{statistics.median(seconds):.1f}, {max(seconds):.1f}",
        "loads that differ from the unbroken run": sum(each["checksum"] != reference[each["step"]] for each in starts),
        "the last attempt": f"exit code {job.codes[0]}, at step {last.get('step')} of {max(reference)}",
        "damaged checkpoints": job.output.count("is damaged"),
        "ends with the unbroken run's weights": job.codes == [0] and last.get("checksum") == reference[max(reference)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=8, help="the process group's, in seconds")
    parser.add_argument("--api", choices=["trainer", "fabric"], default="trainer")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds that are added to each step")
    parser.add_argument("--every", type=int, help="for Recovery; stock Lightning saves every 20 steps")
    parser.add_argument("--snapshot-every", type=int)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--only", choices=["Recovery", "stock"], help="with --api fabric there is no stock job")
    settings = parser.parse_args()
    _, (events,) = run(settings, "unbroken")
    reference = {event["step"]: event["checksum"] for event in events}
    only = "Recovery" if settings.api == "fabric" else settings.only
    for arm in [only] if only else ["Recovery", "stock"]:
        job, attempts = run(settings, arm)
        show(["", arm], summarise(job, attempts, reference).items())
        if refusals := collections.Counter(re.findall(r"nothing was rescued, because (.*)", job.output)):
            show(["rescues refused, because", "times"], refusals.most_common())


if __name__ == "__main__":
    main()
