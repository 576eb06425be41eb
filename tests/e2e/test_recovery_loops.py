"""Each loop that people write with Fabric resumes exactly under ``recover``, or is told at once what to change."""

import functools
import itertools
import os
import queue
import signal
import sys
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.utils.data import DataLoader, IterableDataset

from harness import Rank, economy, run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import ResumableLoader, recover

DATA = torch.linspace(-2, 2, 40).reshape(10, 4).sin()
"""Five batches."""


class Stream(IterableDataset):
    def __init__(self, length=10):
        self.length = length

    def __iter__(self):
        return (DATA[index % 10] + torch.rand(()) for index in range(self.length))


class Script:
    """What the loops have in common. Without ``protected`` it uses nothing of this package."""

    def __init__(self, protected, fault, by_hand):
        economy.prepare()
        self.protected, self.fault, self.by_hand, self.handle = protected, fault, by_hand, None
        parallel = {"strategy": make_strategy("fabric"), **hardware()} if os.environ["JOB_WORLD"] != "1" else {}
        line_up()
        self.fabric = L.Fabric(**parallel or {"accelerator": "cpu"})
        self.fabric.launch()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        self.model, self.optimizer = self.fabric.setup(self.net, torch.optim.Adam(self.net.parameters(), 0.02))
        self.state = {"model": self.model, "optimizer": self.optimizer, "step": 0}

    def loader(self, data=DATA, name="loader"):
        loader = self.fabric.setup_dataloaders(DataLoader(data, 2, shuffle=not isinstance(data, Stream)))
        if self.protected:
            loader = self.state[name] = ResumableLoader(loader)
        return loader

    def recover(self, **more):
        self.state.update(more)
        if self.protected:
            self.handle = recover(self.fabric, self.state, "ckpts", snapshot_every=1, every=5)

    def epochs(self, loader):
        return range(getattr(loader, "epoch", 0), 3)

    def loss(self, x):
        if self.fault and self.fault[1] == self.state["step"]:
            what, self.fault = self.fault[0], None
            if what == "raise":
                raise ValueError("bad batch")
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.model(x) - x[:, :1].cos()).pow(2).mean()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.state["step"] += 1
        with Path("steps").open("a") as file:
            file.write("x")
        if self.by_hand and self.handle:
            self.handle.step()

    def step(self, x):
        self.fabric.backward(loss := self.loss(x))
        self.update()
        return loss.item()

    def train(self, loader, after_epoch=lambda: None):
        for _ in self.epochs(loader):
            losses = [self.step(x) for x in loader]
            after_epoch()
            assert losses or self.state["step"] == 15, "an epoch has ended with no batch before it"


def endless(loader):
    while True:
        yield from loader


def plain(script):
    loader = script.loader()
    script.recover()
    script.train(loader)


def stream(script):
    loader = script.loader(Stream())
    script.recover()
    script.train(loader)


def peeks_before_recover(script):
    next(iter(loader := script.loader()))
    script.recover()
    script.train(loader)


def peeks_after_recover(script):
    loader = script.loader()
    script.recover()
    sample = next(iter(loader))
    script.train(loader, lambda: script.net[0].bias.data.add_(sample.sum() / 100))


def peeks_only_on_a_fresh_start(script):
    loader = script.loader()
    script.recover()
    if not script.state["step"]:
        next(iter(loader))
    script.train(loader)


def normalises_by_a_first_pass(script):
    loader = script.loader()
    script.recover()
    mean = torch.cat(list(loader)).double().mean().float()
    for _ in script.epochs(loader):
        for x in loader:
            script.step(x - mean)


def scores_the_training_set(script):
    loader = script.loader()
    script.recover()
    script.train(loader, torch.no_grad()(lambda: sum(script.model(x).sum() for x in loader)))


def scores_with_other_weights_and_no_sign(script):
    def score():
        script.net[0].weight.data.neg_()
        for x in loader:
            with torch.no_grad():
                script.loss(x)
        script.net[0].weight.data.neg_()

    loader = script.loader()
    script.recover()
    script.train(loader, score)


def scores_before_each_epoch(script):
    loader = script.loader()
    script.recover()
    for _ in script.epochs(loader):
        with torch.no_grad():
            sum(script.model(x).sum() for x in loader)
        for x in loader:
            script.step(x)


def zips(script, lengths=(10, 14)):
    first, second = (script.loader(torch.cat([DATA, -DATA])[:length], f"loader {length}") for length in lengths)
    script.recover()
    for _ in script.epochs(first):
        for x, y in zip(first, second, strict=False):
            script.step(x + y)


def zips_the_longer_first(script):
    zips(script, (14, 10))


def alternates_two_loaders(script):
    sources = [endless(script.loader()), endless(script.loader(-DATA[:6], "other"))]
    script.recover()
    while script.state["step"] < 15:
        script.step(next(sources[script.state["step"] % 2]))


def cycles_as_litgpt_does(script):
    """Its iterator begins the next epoch by itself, it accumulates, and it leaves by ``break`` after a fetch."""
    batches = endless(script.loader())
    script.recover(iterations=0)
    for x in batches:
        if script.state["step"] >= 15:
            break
        script.state["iterations"] += 1
        script.fabric.backward(script.loss(x))
        if script.state["iterations"] % 2 == 0:
            script.update()


def validates_on_a_loader_in_state(script):
    loader, validation = script.loader(), endless(script.loader(-DATA, "validation"))
    script.recover()
    for _ in script.epochs(loader):
        for x in loader:
            script.step(x)
            if script.state["step"] % 3 == 0:
                script.net[0].weight.data.neg_()
                with torch.no_grad():
                    script.model(next(validation))
                script.net[0].weight.data.neg_()


def breaks_each_epoch(script):
    loader = script.loader(torch.cat([DATA, -DATA]))
    script.recover()
    for _ in script.epochs(loader):
        for x in loader:
            script.step(x)
            if script.state["step"] % 5 == 0:
                break


def steps_a_scheduler_each_epoch_and_exports(script):
    loader, schedule = script.loader(), torch.optim.lr_scheduler.ExponentialLR(script.optimizer, 0.5)
    script.recover(schedule=schedule)
    script.train(loader, schedule.step)
    script.net[0].weight.data.mul_(2)


def updates_by_its_own_arithmetic(script):
    loader = script.loader()
    script.recover()
    for _ in script.epochs(loader):
        for x in loader:
            script.optimizer.zero_grad()
            script.fabric.backward(script.loss(x))
            for parameter in script.net.parameters():
                parameter.data -= 0.1 * parameter.grad
            script.state["step"] += 1


def prefetches_as_nanogpt_does(script):
    batches = endless(script.loader())
    script.recover()
    x = next(batches)
    while script.state["step"] < 15:
        loss = script.loss(x)
        x = next(batches)
        script.fabric.backward(loss)
        script.update()


def prefetches_before_the_update(script):
    batches = endless(script.loader())
    script.recover()
    x = next(batches)
    while script.state["step"] < 15:
        script.fabric.backward(script.loss(x))
        x = next(batches)
        script.update()


def looks_one_batch_ahead(script):
    loader = script.loader()
    script.recover()
    for _ in script.epochs(loader):
        for x, _ in itertools.pairwise(itertools.chain(loader, [None])):
            script.step(x)


def has_no_loader(script):
    script.recover()
    while script.state["step"] < 15:
        script.step(DATA[torch.randint(10, (2,))])


def reads_on_a_thread(script):
    def read():
        for x in itertools.islice(endless(loader), 15):
            batches.put(x)

    loader, batches = script.loader(), queue.Queue(3)
    script.recover()
    threading.Thread(target=read, daemon=True).start()
    while script.state["step"] < 15:
        script.step(batches.get())


def uses_itertools_cycle(script):
    batches = itertools.cycle(script.loader())
    script.recover()
    while script.state["step"] < 15:
        script.step(next(batches))


def streams_unequally(script):
    batches = endless(script.loader(Stream(6 + 4 * script.fabric.global_rank)))
    script.recover()
    while script.state["step"] < 15:
        script.step(next(batches))


def joins(script):
    loader = script.loader(Stream(6 + 4 * script.fabric.global_rank))
    script.recover()
    with Join([script.model._forward_module]):
        for x in loader:
            script.step(x)


def draws_before_it_fetches(script):
    batches = endless(script.loader())
    script.recover()
    while script.state["step"] < 15:
        noise = torch.randn(2, 4)
        script.step(next(batches) + noise)


def trains_a_critic_twice(script):
    critic = torch.nn.Linear(4, 1)
    batches, own = endless(script.loader()), torch.optim.SGD(critic.parameters(), 0.1)
    script.recover(critic=critic, own=own)
    while script.state["step"] < 15:
        for _ in range(2):
            critic(x := next(batches)).pow(2).mean().backward()
            own.step(), own.zero_grad()
        script.step(x + critic(x).detach())


def learns_a_bare_parameter(script):
    scale, loader = torch.nn.Parameter(torch.ones(1)), script.loader()
    script.optimizer.add_param_group({"params": [scale]})
    script.recover(scale=scale)
    for _ in script.epochs(loader):
        for x in loader:
            script.step(x * script.state["scale"])


def catches_its_errors(script, code):
    loader, schedule = script.loader(), torch.optim.lr_scheduler.StepLR(script.optimizer.optimizer, 1, 0.5)
    script.recover(schedule=schedule)

    def end_epoch():
        if script.fault == ("in validation", script.state["step"]):
            raise ValueError
        schedule.step()

    try:
        for _ in script.epochs(loader):
            for x in loader:
                script.fault, fault = None, script.fault
                script.step(x)
                script.fault = fault
            end_epoch()
    except ValueError:
        sys.exit(code)


@pytest.mark.parametrize(("step", "code"), [(5, 1), (10, 0)])
def test_an_epochs_end_that_a_caught_error_has_cut_short_is_run_again(step, code, tmp_path):
    loop = functools.partial(catches_its_errors, code=code)
    run(run_script, loop=loop, world=1, folder=tmp_path, fault=("in validation", step))
    assert run(run_script, loop=loop, world=1, folder=tmp_path).finished().result() == unbroken(loop)


def run_script(loop, protected=True, fault=None, by_hand=False):
    script = Script(protected, fault, by_hand)
    loop(script)
    Rank({}, {}).publish([script.state["step"], *(each.tolist() for each in script.net.parameters())])


@functools.cache
def unbroken(loop, world=1):
    return run(run_script, loop=loop, protected=False, world=world).finished().result()


def check_exact(loop, folder, world=1, **settings):
    """Strike in an epoch's middle, its last step and its first, and then run the finished job once more."""
    settings.update(loop=loop, world=world, folder=folder)
    for fault in [("SIGTERM", 2), ("raise", 5), ("SIGTERM", 9), ("raise", 13), None, None]:
        job = run(run_script, fault=fault, **settings)
        assert "collguard: warning" not in job.output, job.gist
        if fault:
            assert all(job.codes), job.gist
        else:
            assert job.finished().result() == unbroken(loop, world), job.gist
    assert len((folder / "steps").read_text() if (folder / "steps").exists() else "") <= 18 * world, job.gist


EXACT = [
    *(plain, stream, peeks_before_recover, peeks_after_recover, peeks_only_on_a_fresh_start),
    *(normalises_by_a_first_pass, scores_the_training_set, scores_with_other_weights_and_no_sign),
    *(scores_before_each_epoch, zips, zips_the_longer_first, alternates_two_loaders, cycles_as_litgpt_does),
    *(validates_on_a_loader_in_state, breaks_each_epoch, steps_a_scheduler_each_epoch_and_exports),
    *(updates_by_its_own_arithmetic, learns_a_bare_parameter),
]
NEED_STEP = [
    *(prefetches_as_nanogpt_does, prefetches_before_the_update, looks_one_batch_ahead, has_no_loader),
    *(draws_before_it_fetches, trains_a_critic_twice),
]


@pytest.mark.parametrize("loop", EXACT, ids=lambda loop: loop.__name__)
@pytest.mark.sampled
def test_a_loop_resumes_exactly(loop, tmp_path):
    check_exact(loop, tmp_path)


@pytest.mark.parametrize("loop", NEED_STEP, ids=lambda loop: loop.__name__)
def test_a_loop_with_no_safe_fetch_is_told_to_call_step_and_is_then_exact(loop, tmp_path):
    job = run(run_script, loop=loop, world=1, fault=("raise", 5))
    assert "Call step()" in job.output and not list(job.folder.rglob("*.ckpt")), job.gist
    check_exact(loop, tmp_path, by_hand=True)


def test_ranks_whose_streams_end_at_different_steps_resume_exactly(tmp_path):
    check_exact(streams_unequally, tmp_path, world=2)


@pytest.mark.parametrize(
    ("loop", "by_hand", "told"),
    [
        (reads_on_a_thread, False, "another thread reads its ResumableLoader, so it saves nothing. Call step()"),
        (reads_on_a_thread, True, "a resume will not be exact"),
        (uses_itertools_cycle, False, "itertools.cycle keeps the batches"),
    ],
)
def test_a_loop_that_cannot_be_exact_is_told_so_and_trains_on(loop, by_hand, told):
    job = run(run_script, loop=loop, by_hand=by_hand, world=2).finished()
    assert told in job.output and job.result()[0] == 15 and not job.incidents, job.gist


def test_ranks_that_make_unequal_numbers_of_steps_are_not_harmed():
    assert run(run_script, loop=joins, world=2).finished().result() == unbroken(joins, 2)
