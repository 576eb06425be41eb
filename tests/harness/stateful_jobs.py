"""Seeded jobs, made of parts that keep state in the ways that people do, and struck by a fault at a random instant.

The oracle is the same job, unbroken and without this package: :func:`differences` compares all that the two leave.
"""

import copy
import os
import pickle
import random
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from harness import economy, jobs
from harness.abilities import FSDP2_ON_CPU
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import CollGuard, Recovery, ResumableLoader, guard, recover

EPOCHS, BATCHES = 3, 6
_STALL_TIMEOUT = 4


class Part:
    """One way to keep state. What ``state_dict`` returns goes in a callback, a save hook or Fabric's ``state``."""

    on_fsdp2 = True

    def __init__(self, net, rank, chance):
        self.net, self.rank = net, rank
        self.build(chance)

    def build(self, chance):
        pass

    def shape_input(self, x):
        return x

    def after_step(self):
        pass

    def swap(self):
        """Called before a validation, and again after it."""

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name not in ("net", "rank")}

    def load_state_dict(self, state):
        vars(self).update(state)


def everyones(x):
    rows = [torch.empty_like(x) for _ in range(torch.distributed.get_world_size())]
    torch.distributed.all_gather(rows, x.contiguous())
    return torch.cat(rows)


class Queue(Part):
    """As in MoCo: buffers that the forward pass changes."""

    def build(self, chance):
        self.net.register_buffer("queue", torch.zeros(chance.choice([8, 100_000]), 4))
        self.net.register_buffer("at", torch.zeros((), dtype=torch.long))

    def shape_input(self, x):
        net, shaped = self.net, x + self.net.queue[:8].mean(0)
        net.queue[int(net.at) % 8] = everyones(x).mean(0)
        net.at += 1
        return shaped


class Codebook(Part):
    """A frozen parameter that is moved through ``.data``."""

    on_fsdp2 = False

    def build(self, chance):
        self.net.codebook = nn.Parameter(torch.zeros(chance.choice([1, 100_000]), 4), requires_grad=False)

    def shape_input(self, x):
        self.net.codebook.data[0].lerp_(everyones(x).float().mean(0), 0.3)
        return x - self.net.codebook[0]


class Masked(Part):
    """A trained parameter that holds -inf from the start."""

    on_fsdp2 = False

    def build(self, chance):
        self.net.gate = nn.Parameter(torch.tensor([0.0, 0.5, -torch.inf, 1.0]))

    def shape_input(self, x):
        return x * (1 + self.net.gate.softmax(0))


class Normalised(Part):
    on_fsdp2 = False

    def build(self, chance):
        self.net.norm = nn.BatchNorm1d(4)

    def shape_input(self, x):
        return self.net.norm(x)


class Temperature(nn.Module):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class ExtraState(Part):
    on_fsdp2 = False

    def build(self, chance):
        self.net.temperature = Temperature()

    def shape_input(self, x):
        self.net.temperature.calls += 1
        return x * (1 + 0.01 * self.net.temperature.calls)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Average(Part):
    """An average of the weights, updated through ``.data``, and swapped in for each validation."""

    on_fsdp2 = False

    def build(self, chance):
        self.shadow = [each.detach().clone() for each in self.net.layers.parameters()]

    def after_step(self):
        for shadow, parameter in zip(self.shadow, self.net.layers.parameters(), strict=True):
            shadow.data.lerp_(parameter.data, 0.2)

    def swap(self):
        for shadow, parameter in zip(self.shadow, self.net.layers.parameters(), strict=True):
            own = parameter.data.clone()
            parameter.data.copy_(shadow)
            shadow.data.copy_(own)


class Mixup(Part):
    def build(self, chance):
        self.generator = np.random.default_rng(3)

    def shape_input(self, x):
        return x.lerp(x.flip(0), self.generator.beta(1, 1))


class GlobalDraws(Part):
    def shape_input(self, x):
        return x + 0.1 * (random.random() + np.random.rand())


class History(Part):
    """A NumPy array and a long list that change in place, and a counter."""

    def build(self, chance):
        self.counts, self.window, self.calls = np.zeros(chance.choice([4, 5000])), [0.0] * 300, 0

    def shape_input(self, x):
        self.calls += 1
        self.counts[self.calls % 4] += 1
        self.window[self.calls % 3] += 0.01
        return x + sum(self.window) + 0.01 * self.counts[0]


class OnRankZero(Part):
    def build(self, chance):
        self.total = torch.zeros(4) if self.rank == 0 else None

    def shape_input(self, x):
        if self.rank == 0:
            self.total += x.detach().sum(0)
        return x


class DrawsAsItSaves(Part):
    """Its save hook draws random numbers, which a run without this package would not have drawn."""

    def state_dict(self):
        torch.rand(1), random.random(), np.random.rand()
        return {}


PARTS = [
    *(Queue, Codebook, Masked, Normalised, ExtraState, Average),
    *(Mixup, GlobalDraws, History, OnRankZero, DrawsAsItSaves),
]
UPDATES = ["plain", "accumulated", "zeroed first", "two optimizers", "leaking", "sam", "scaler"]
FAULTS = ["raise", "raise on all", "SIGKILL", "SIGKILL on all", "SIGTERM", "hang"]


@dataclass(frozen=True)
class Plan:
    seed: int
    api: str
    kind: str
    world: int
    parts: tuple
    update: str
    in_hook: bool
    """Under Trainer, the parts' state goes through the module's save hook, and not through a callback."""
    recovery: dict
    fault: str
    victim: int
    batch: int
    calls: int
    """The fault strikes this many Python calls after that batch has begun."""

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        api, kind = ["trainer", "fabric"][seed % 2], "fsdp2" if seed % 6 >= 4 and FSDP2_ON_CPU else "ddp"
        usable = [part for part in PARTS if kind == "ddp" or part.on_fsdp2]
        world = chance.choice([2, 2, 2, 3])
        return cls(
            seed=seed,
            api=api,
            kind=kind,
            world=world,
            parts=tuple(chance.sample(usable, chance.randint(1, 4))),
            update=chance.choice([each for each in UPDATES if kind == "ddp" or each not in ("scaler", "leaking")]),
            in_hook=chance.random() < 0.5,
            recovery={"snapshot_every": chance.choice([None, 1, 1, 2]), "every": chance.choice([None, 2, 5])},
            fault=chance.choice(FAULTS),
            victim=chance.randrange(world),
            batch=chance.randrange(EPOCHS * BATCHES - 1),
            calls=int(4000 * chance.random() ** 2),
        )


class Sam(torch.optim.Optimizer):
    """Sharpness-aware minimisation, which is driven by two methods other than ``step``."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups, self.state = self.base.param_groups, self.base.state

    @torch.no_grad()
    def climb(self):
        self.moves = {each: 0.05 * each.grad for each in self.param_groups[0]["params"]}
        for parameter, move in self.moves.items():
            parameter.add_(move)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for parameter, move in self.moves.items():
            parameter.sub_(move)
        self.base.step()
        self.zero_grad()

    def step(self, closure=None):
        self.base.step()

    def load_state_dict(self, state_dict):
        self.base.load_state_dict(state_dict)
        self.param_groups, self.state = self.base.param_groups, self.base.state


class Net(nn.Module):
    def __init__(self, plan, rank):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))
        chance = random.Random(plan.seed)
        self.parts = {part.__name__: part(self, rank, chance) for part in plan.parts}

    def forward(self, x):
        target = x[:, :1].cos()
        for part in self.parts.values() if self.training else ():
            x = part.shape_input(x)
        return (self.layers(x) - target).pow(2).mean()

    def each_part(self, method):
        for part in self.parts.values():
            getattr(part, method)()


def shard(net, mesh):
    from torch.distributed.fsdp import fully_shard

    for module in (net.layers[0], net.layers[-1], net):
        fully_shard(module, mesh=mesh["data_parallel"])
    return net


class Work:
    """What a rank does with a batch, the same under Trainer's manual optimization and under Fabric."""

    def __init__(self, plan, is_struck):
        self.plan, self.rank, self.is_struck = plan, int(os.environ["RANK"]), is_struck
        self.net = Net(plan, self.rank)
        self.accumulate = 2 if plan.update == "accumulated" else 1

    def make_optimizers(self):
        trained = [each for each in self.net.parameters() if each.requires_grad]
        if self.plan.update == "sam":
            return [Sam(trained)]
        count = 2 if self.plan.update in ("two optimizers", "leaking") else 1
        return [torch.optim.Adam(trained[index::count], 0.02) for index in range(count)]

    def make_loaders(self):
        data = torch.linspace(-2, 2, BATCHES * 2 * self.plan.world * 4).reshape(-1, 4).sin()
        return DataLoader(data, 2, shuffle=True), DataLoader(data[: 2 * self.plan.world], 2)

    def seed(self):
        torch.manual_seed(self.rank), random.seed(self.rank), np.random.seed(self.rank)

    def loss(self, model, x, number):
        """``number`` counts the run's batches. With a scaler, some overflow."""
        if self.is_struck and number == self.plan.batch:
            self.is_struck = False
            if self.rank == self.plan.victim or self.plan.fault.endswith("on all"):
                arm(self.plan.fault, self.plan.calls, self.rank)
        return model(x) * (torch.inf if self.plan.update == "scaler" and number % 5 == 3 else 1)

    def train_by_hand(self, model, x, number, optimizers, backward):
        update = self.plan.update
        if update == "zeroed first":
            optimizers[0].zero_grad()
        backward(self.loss(model, x, number))
        if update == "sam":
            optimizers[0].climb()
            backward(model(x))
            optimizers[0].descend()
        elif (number + 1) % self.accumulate == 0:
            for index, optimizer in enumerate(optimizers):
                if index and update == "leaking":  # as in a GAN whose generator's loss reaches the discriminator
                    backward(model(x))
                if not index or update == "leaking" or number % 2:  # the second optimizer accumulates two batches
                    optimizer.step()
                    if update != "zeroed first":
                        optimizer.zero_grad()

    def finish(self, optimizers, **more):
        sys.setprofile(None)
        net = self.net
        values = {"weights": net.state_dict(), "optimizers": [each.state_dict() for each in optimizers], **more}
        values["parts"] = {name: part.state_dict() for name, part in net.parts.items()}
        Path(f"result-{self.rank}").write_bytes(pickle.dumps(dict(flattened(copy.copy(values)))))


def arm(fault, left, rank):
    """Have ``fault`` strike after ``left`` more Python calls."""
    fault = fault.removesuffix(" on all")

    def count(frame, event, _):
        nonlocal left
        left -= event == "call"
        # An error comes from the program or its libraries. Python's own code and this package's raise none.
        can_raise = frame.f_globals.get("__name__", "").startswith(("torch.", "lightning.", "harness."))
        if left < 0 and event == "call" and (fault != "raise" or can_raise):
            sys.setprofile(None)
            Path(f"mark-fault-{rank}").touch()
            if fault == "raise":
                raise ValueError("a bad batch")
            time.sleep(1000) if fault == "hang" else os.kill(os.getpid(), getattr(signal, fault))

    sys.setprofile(count)


def flattened(value, path=""):
    """Yield each value in a nested state by its path, in a form that ``==`` compares bit for bit."""
    if isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flattened(item, f"{path}/{key}")
    elif isinstance(value, torch.Tensor | np.ndarray):
        yield path, np.asarray(local(value).detach() if isinstance(value, torch.Tensor) else value).tobytes()
    else:
        yield path, repr(value)


class Keeper(L.Callback):
    def __init__(self, net):
        self.net = net

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.net.parts.items()}

    def load_state_dict(self, state):
        for name, own in state.items():
            self.net.parts[name].load_state_dict(own)


class Module(L.LightningModule):
    def __init__(self, work):
        super().__init__()
        self.work, self.net = work, work.net
        self.automatic_optimization = work.plan.update in ("plain", "accumulated", "scaler")

    def setup(self, stage):
        self.work.seed()

    def configure_model(self):
        if self.work.plan.kind == "fsdp2" and not hasattr(self.net, "unshard"):
            shard(self.net, self.device_mesh)

    def configure_optimizers(self):
        optimizers = self.work.make_optimizers()
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.8)]

    def training_step(self, x, index):
        number = self.current_epoch * BATCHES + index
        if self.automatic_optimization:
            return self.work.loss(self.net, x, number)
        optimizers = self.optimizers() if len(self.trainer.optimizers) > 1 else [self.optimizers()]
        return self.work.train_by_hand(self.net, x, number, optimizers, self.manual_backward)

    def on_train_batch_end(self, *_):
        self.net.each_part("after_step")

    def validation_step(self, x, index):
        self.log("checked", self.net(x) + 0.01 * torch.rand(()), sync_dist=True)

    def on_validation_start(self):
        self.net.each_part("swap")

    on_validation_end = on_validation_start

    def on_save_checkpoint(self, checkpoint):
        if self.work.plan.in_hook:
            checkpoint["parts"] = Keeper(self.net).state_dict()

    def on_load_checkpoint(self, checkpoint):
        Keeper(self.net).load_state_dict(checkpoint.get("parts", {}))


def train(plan, is_protected, is_struck):
    torch.set_num_threads(1)
    economy.prepare()
    work = Work(plan, is_struck)
    settings = {"parallelize_fn": shard} if (plan.api, plan.kind) == ("fabric", "fsdp2") else {}
    strategy = make_strategy(plan.api, plan.kind, **settings)
    line_up()
    plugins = L.fabric.plugins if plan.api == "fabric" else L.pytorch.plugins
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2)
    precision = [plugins.MixedPrecision("16-mixed", "cpu", scaler)] if plan.update == "scaler" else []
    options = {"stall_timeout": _STALL_TIMEOUT} if is_struck and plan.fault == "hang" else {}
    if plan.api == "fabric":
        strategy = guard(strategy, **options) if is_protected else strategy
        train_with_fabric(L.Fabric(strategy=strategy, plugins=precision, **hardware()), work, is_protected)
        return
    module = Module(work)
    callbacks = [] if plan.in_hook else [Keeper(work.net)]
    trainer = L.Trainer(
        strategy=strategy,
        plugins=precision,
        callbacks=callbacks + ([CollGuard(**options), Recovery("ckpts", **plan.recovery)] if is_protected else []),
        accumulate_grad_batches=work.accumulate,
        max_epochs=EPOCHS,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
        **hardware(),
    )
    trainer.fit(module, *work.make_loaders())
    work.finish(trainer.optimizers)


def train_with_fabric(fabric, work, is_protected):
    fabric.launch()
    net, model = work.net, fabric.setup_module(work.net)
    bare = work.make_optimizers()
    optimizers = [fabric.setup_optimizers(each) for each in bare]
    schedule = torch.optim.lr_scheduler.ExponentialLR(bare[0], 0.8)
    loader, validation = fabric.setup_dataloaders(*work.make_loaders())
    work.seed()
    state = {"model": model, "schedule": schedule, "batches": 0, **net.parts}
    state.update({f"optimizer {index}": each for index, each in enumerate(optimizers)})
    if is_protected:
        loader = state["loader"] = ResumableLoader(loader)
        recover(fabric, state, "ckpts", **work.plan.recovery)
    for _ in range(loader.epoch if is_protected else 0, EPOCHS):
        for x in loader:
            work.train_by_hand(model, x, state["batches"], optimizers, fabric.backward)
            net.each_part("after_step")
            state["batches"] += 1
        net.eval().each_part("swap")
        with torch.no_grad():
            fabric.all_reduce(sum(model(x) + torch.rand(()) for x in validation))
        net.train().each_part("swap")
        schedule.step()
    for module in net.modules():
        getattr(module, "reshard", lambda: None)()
    work.finish(bare, batches=state["batches"], schedule=schedule.state_dict())


def differences(seed):
    """Break the job of ``seed``, and run it again. Return what differs from the unbroken job, and the two attempts."""
    plan = Plan.draw(seed)
    settings = {"plan": plan, "world": plan.world}
    unbroken = jobs.run(train, is_protected=False, is_struck=False, **settings).finished()
    struck = jobs.run(train, is_protected=True, is_struck=True, **settings)
    said = struck.gist
    for incident in struck.folder.rglob("incident-*.json"):
        incident.unlink()
    resumed = jobs.run(train, folder=struck.folder, is_protected=True, is_struck=False, **settings)
    if any(resumed.codes):
        return [f"exit codes {resumed.codes}"], said, resumed.gist
    # Under DDP an ordinary checkpoint has rank 0's state alone, and the next forward pass gives the others its buffers.
    differing = set()
    for rank in range(plan.world if plan.kind == "fsdp2" else 1):
        expected, found = unbroken.result(rank), resumed.result(rank)
        paths = (path for path in expected.keys() | found.keys() if rank == 0 or "OnRankZero" not in path)
        differing |= {path for path in paths if expected.get(path) != found.get(path)}
    return sorted(differing), said, resumed.gist
