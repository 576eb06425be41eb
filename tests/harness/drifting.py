"""Short runs whose replicas part by mistake or by design. Many run in one job, one after the other."""

import dataclasses
import gc

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from harness.training import Rank, hardware, line_up, make_strategy
from lightning_collguard import CollGuard, guard
from lightning_collguard._internals.protocol import codec
from lightning_collguard.drift.fingerprints import Fingerprints
from lightning_collguard.guarding.monitor import monitor

STEPS = 6


class Stream(IterableDataset):
    def __init__(self, seed, batches=STEPS):
        self.seed, self.batches = seed, batches

    def __iter__(self):
        return iter(torch.randn(4 * self.batches, 8, generator=torch.Generator().manual_seed(self.seed)))


def own_data(batches=STEPS):
    return DataLoader(Stream(dist.get_rank(), batches), batch_size=4)


def same_data():
    return DataLoader(Stream(0), batch_size=4)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


def set_up(fabric, raw=None, optimizer=torch.optim.Adam):
    raw = raw or network()
    return (raw, *fabric.setup(raw, optimizer(raw.parameters(), lr=0.01)))


def loop(fabric, forward, optimizer, data=None, each=lambda step: None):
    """Train for an epoch. ``each`` comes before an update, and skips it by returning ``False``."""
    for step, batch in enumerate(own_data() if data is None else data):
        batch = fabric.to_device(batch)
        loss = nn.functional.cross_entropy(forward(batch), (batch[:, 0] > 0).long())
        fabric.backward(loss)
        if each(step) is not False:
            optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def perturb(parameter):
    parameter.data.add_(torch.rand_like(parameter))


class Noise:
    """Adds noise of each rank's own to a module's weights, and takes it away again, with rounding errors."""

    def __init__(self, module):
        self.parameters, self.added = list(module.parameters()), []
        self.generator = torch.Generator().manual_seed(dist.get_rank())

    def add(self):
        self.added = [0.1 * torch.randn(each.shape, generator=self.generator) for each in self.parameters]
        for parameter, noise in zip(self.parameters, self.added, strict=True):
            parameter.data.add_(noise)

    def remove(self):
        for parameter, noise in zip(self.parameters, self.added, strict=False):
            parameter.data.sub_(noise)
        self.added = []


def loop_with_noise(fabric, add, remove, data=own_data, bypass=False):
    """Train for two epochs, with noise from the point ``add`` of a step to the point ``remove``."""
    raw, model, optimizer = set_up(fabric)
    noise = Noise(raw)

    def reach(point):
        if point == remove:
            noise.remove()
        if point == add:
            noise.add()

    for _ in range(2):
        for batch in data():

            def closure(batch=batch):
                optimizer.zero_grad()
                fabric.backward((raw if bypass else model)(batch).pow(2).mean())
                reach("backward")

            reach("start")
            optimizer.step(closure=closure)
            reach("end")


# Mistakes


def bypasses_the_wrapper(fabric):
    raw, _wrapper, optimizer = set_up(fabric)
    loop(fabric, raw, optimizer)


def bypasses_with_gradients_that_sum_to_zero(fabric):
    raw, _wrapper, optimizer = set_up(fabric, nn.Linear(8, 3, bias=False), torch.optim.SGD)
    loop(fabric, raw, optimizer)


def bypasses_and_drops_the_wrapper(fabric):
    raw, wrapper, optimizer = set_up(fabric)
    del wrapper
    gc.collect()
    loop(fabric, raw, optimizer)


def loads_on_rank_0(fabric):
    raw, model, optimizer = set_up(fabric)
    if fabric.global_rank == 0:
        raw.load_state_dict(network().state_dict())
    loop(fabric, model, optimizer)


def loads_a_frozen_layer_on_rank_0(fabric):
    raw = network()
    raw[0].requires_grad_(False)
    raw, model, optimizer = set_up(fabric, raw)
    if fabric.global_rank == 0:
        perturb(raw[0].weight)
    loop(fabric, model, optimizer)


def loads_different_checkpoints(fabric):
    _, model, optimizer = set_up(fabric)
    state = {"model": model, "optimizer": optimizer}
    for name in ("old.ckpt", "new.ckpt"):
        loop(fabric, model, optimizer)
        fabric.save(name, state)
    fabric.load("old.ckpt" if fabric.global_rank == 2 else "new.ckpt", state)
    loop(fabric, model, optimizer)


def unfreezes_late(fabric):
    raw = network()
    raw[0].requires_grad_(False)
    raw, model, optimizer = set_up(fabric, raw)
    loop(fabric, model, optimizer)
    raw[0].requires_grad_(True)
    loop(fabric, model, optimizer)


def skips_an_update(fabric):
    _, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer, each=lambda step: (step, fabric.global_rank) != (2, 1))


def changes_a_weight_near_the_end(fabric):
    raw, model, optimizer = set_up(fabric)

    def change(step):
        if (step, fabric.global_rank) == (9, 2):
            perturb(raw[2].bias)

    loop(fabric, model, optimizer, own_data(11), change)


def steps_its_scheduler_on_rank_0(fabric):
    _, model, optimizer = set_up(fabric)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(2):
        loop(fabric, model, optimizer)
        if fabric.global_rank == 0:
            scheduler.step()


def bypasses_the_wrapper_under_noise(fabric):
    loop_with_noise(fabric, "start", "backward", bypass=True)


def never_removes_its_noise(fabric):
    loop_with_noise(fabric, "start", None)


def bypasses_with_no_loader(fabric):
    raw, _wrapper, optimizer = set_up(fabric)
    loop(fabric, raw, optimizer, list(own_data()))


def does_not_shard(fabric):
    _, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer, same_data())


# By design


def trains_plainly(fabric):
    _, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer)


def accumulates(fabric):
    _, model, optimizer = set_up(fabric)
    for step, batch in enumerate(own_data()):
        with fabric.no_backward_sync(model, enabled=step % 2 == 0):
            fabric.backward(model(batch).pow(2).mean())
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()


def averages_by_hand(fabric):
    raw, model, optimizer = set_up(fabric)
    for step, batch in enumerate(own_data()):
        with fabric.no_backward_sync(model):
            fabric.backward(model(batch).pow(2).mean())
        optimizer.step()
        optimizer.zero_grad()
        for parameter in raw.parameters() if step % 4 == 3 else ():
            parameter.data.copy_(fabric.all_reduce(parameter.data))


def reduces_gradients_by_hand(fabric):
    raw, _wrapper, optimizer = set_up(fabric)
    loop(fabric, raw, optimizer, each=lambda _: [dist.all_reduce(each.grad) for each in raw.parameters()])


def uses_post_local_sgd(fabric):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = fabric.setup_module(network())
    state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1)
    model._forward_module.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    local = torch.optim.SGD(model.parameters(), lr=0.1)
    loop(fabric, model, fabric.setup_optimizers(local))
    averaging = PostLocalSGDOptimizer(local, PeriodicModelAverager(period=4, warmup_steps=1))
    loop(fabric, model, fabric.setup_optimizers(averaging))


def compresses_gradients(fabric):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    _, model, optimizer = set_up(fabric)
    model._forward_module.register_comm_hook(None, default_hooks.fp16_compress_hook)
    loop(fabric, model, optimizer)


def has_experts(fabric):
    raw = network()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(raw, ["0.weight", "0.bias"])
    perturb(raw[0].weight)
    groups = [{"params": raw[0].parameters(), "lr": 0.1 / (1 + fabric.global_rank)}, {"params": raw[1:].parameters()}]
    loop(fabric, *fabric.setup(raw, torch.optim.SGD(groups, lr=0.01)))


def has_an_optimizer_of_its_own_on_rank_0(fabric):
    _, model, optimizer = set_up(fabric)
    head = nn.Linear(8, 3)
    own = fabric.setup_optimizers(torch.optim.SGD(head.parameters(), lr=0.1))
    loop(fabric, model, optimizer, each=lambda _: own.step() if fabric.global_rank == 0 else None)


def keeps_statistics_in_a_frozen_parameter(fabric):
    raw = network()
    raw.mean = nn.Parameter(torch.zeros(8), requires_grad=False)

    def update(module, inputs):
        module.mean.data.lerp_(inputs[0].mean(0), 0.1)

    raw.register_forward_pre_hook(update)
    loop(fabric, *set_up(fabric, raw)[1:])


def swaps_weights_on_rank_0_to_evaluate(fabric):
    raw, model, optimizer = set_up(fabric)
    for _ in range(2):
        loop(fabric, model, optimizer)
        if fabric.global_rank == 0:
            kept = raw[0].weight.detach().clone()
            perturb(raw[0].weight)
            list(same_data())
            raw[0].weight.data.copy_(kept)


def removes_noise_before_the_update(fabric):
    loop_with_noise(fabric, "start", "backward")


def removes_noise_after_the_update(fabric):
    loop_with_noise(fabric, "start", "end")


def adds_noise_for_the_next_batch(fabric):
    loop_with_noise(fabric, "end", "backward")


def removes_noise_late_with_no_loader(fabric):
    batches = list(own_data())
    loop_with_noise(fabric, "start", "end", lambda: batches)


def adds_noise_to_weights_near_zero(fabric):
    raw = nn.Linear(8, 3)
    nn.init.zeros_(raw.bias)
    model, optimizer = fabric.setup(raw, torch.optim.SGD(raw.parameters(), lr=1e-6))
    noise = Noise(raw)
    loop(fabric, lambda batch: noise.add() or model(batch), optimizer, each=lambda _: noise.remove())


def minimises_sharpness(fabric):
    """Each rank climbs along its own gradient, as in SAM, and the ranks average the gradients that they find there."""
    raw, model, optimizer = set_up(fabric)
    for batch in own_data():
        with fabric.no_backward_sync(model):
            fabric.backward(model(batch).pow(2).mean())
        kept = [each.detach().clone() for each in raw.parameters()]
        for each in raw.parameters():
            each.data.add_(each.grad, alpha=0.05)

        def closure(batch=batch, kept=kept):
            optimizer.zero_grad()
            fabric.backward(model(batch).pow(2).mean())
            for each, old in zip(raw.parameters(), kept, strict=True):
                each.data.copy_(old)

        optimizer.step(closure=closure)
        optimizer.zero_grad()


def shards_the_optimizer(fabric):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = fabric.setup_module(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    loop(fabric, model, fabric.setup_optimizers(optimizer))


def joins_uneven_inputs(fabric):
    _, model, optimizer = set_up(fabric, nn.Linear(8, 3), torch.optim.SGD)
    for _ in range(2):
        with Join([model._forward_module]):
            loop(fabric, model, optimizer, own_data(3 + fabric.global_rank))


def rounds_differently(fabric):
    raw, model, optimizer = set_up(fabric)
    weight = raw[0].weight.data
    loop(fabric, model, optimizer, each=lambda _: weight.copy_(weight.nextafter(weight + fabric.global_rank - 1)))


def becomes_nan_everywhere(fabric):
    raw, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer, each=lambda _: raw[0].weight.data.fill_(torch.nan))


def repeats_one_batch(fabric):
    _, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer, DataLoader(torch.ones(4 * STEPS, 8), batch_size=4))


def mixes_in_a_common_loader(fabric):
    _, model, optimizer = set_up(fabric)
    loop(fabric, model, optimizer, (own + common for own, common in zip(own_data(), same_data(), strict=True)))


# Device meshes, on 4 ranks


def on_a_mesh(fabric, data=None, each=lambda raw, optimizer, step: None):
    torch.manual_seed(0)
    raw = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4))
    model = fabric.setup_module(raw)
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.1))
    loop(fabric, model, optimizer, data, lambda step: each(raw, optimizer, step))


def sharded_by(parallelize):
    def decorate(scenario):
        scenario.parallelize = parallelize
        return scenario

    return decorate


def fully(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (4,)))


def in_two_copies(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)


def by_tensors(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh["tensor_parallel"], {"0": ColwiseParallel(), "1": RowwiseParallel()})


@sharded_by(fully)
def shards_fully(fabric):
    on_a_mesh(fabric)


@sharded_by(in_two_copies)
def shards_and_replicates(fabric):
    on_a_mesh(fabric)


@sharded_by(by_tensors)
def gives_tensor_parallel_ranks_the_same_batches(fabric):
    on_a_mesh(fabric, same_data())


@sharded_by(fully)
def changes_a_learning_rate_under_fsdp(fabric):
    def change(raw, optimizer, step):
        if (step, fabric.global_rank) == (2, 3):
            optimizer.param_groups[0]["lr"] = 0.05

    on_a_mesh(fabric, each=change)


@sharded_by(in_two_copies)
def changes_one_copy_of_a_shard(fabric):
    def change(raw, optimizer, step):
        if (step, fabric.global_rank) == (2, 3):
            perturb(raw[1].weight._local_tensor)

    on_a_mesh(fabric, each=change)


def run_scenarios(scenarios, on_mesh=False):
    """Run each scenario in one guarded Fabric, and publish the fingerprints that it left, as they would be sent."""
    strategy = make_strategy("fabric")
    if on_mesh:
        strategy = L.fabric.strategies.ModelParallelStrategy(
            lambda model, mesh: scenario.parallelize(model, mesh), data_parallel_size=2, tensor_parallel_size=2
        )
    line_up()
    fabric = L.Fabric(strategy=guard(strategy), **hardware())
    fabric.launch()
    probe, sent = monitor.current().drift, {}
    for scenario in scenarios:
        old = {series.name for series in probe.latest.series}
        torch.manual_seed(fabric.global_rank)
        scenario(fabric)
        if fabric.device.type == "cuda":  # the host is ahead, and reads the last checks only in a later step
            torch.cuda.synchronize()
            probe.end_run()
        new = tuple(series for series in probe.latest.series if series.name not in old)
        sent[scenario.__name__] = codec.encode(Fingerprints(1, new))
    assert probe.is_on
    Rank({}, {}).publish(sent)


class Classifier(L.LightningModule):
    """Logs under keys that ``train_keys`` and ``validation_keys`` give for each rank, and follows ``val_loss``."""

    def __init__(self, plan):
        super().__init__()
        self.plan, self.net = plan, network()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    def train_dataloader(self):
        return own_data() if self.plan.shards else same_data()

    def val_dataloader(self):
        return same_data()

    def training_step(self, batch, index):
        for key in self.plan.train_keys.get((self.global_rank, self.global_step), ["loss"]):
            self.log(key, 1.0, sync_dist=True)
        self.log(f"unsynced on rank {self.global_rank}", 1.0)
        return self.net(batch).pow(2).mean()

    def validation_step(self, batch, index):
        rises = self.global_rank == 1 and self.current_epoch == 1
        self.log("val_loss", 10.0 if rises else 5.0 - self.current_epoch, sync_dist=self.plan.syncs_val_loss)
        for key in self.plan.validation_keys.get(self.global_rank, ["cat", "dog"]):
            self.log(key, 1.0, sync_dist=True)


@dataclasses.dataclass
class Plan:
    shards: bool = True
    syncs_val_loss: bool = True
    train_keys: dict = dataclasses.field(default_factory=dict)
    validation_keys: dict = dataclasses.field(default_factory=dict)


def fit(plan, guarded=True):
    """Fit a :class:`Classifier`, and publish its weights and whether drift was reported."""
    torch.manual_seed(0)
    line_up()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [CollGuard()] if guarded else []
    trainer = L.Trainer(strategy=make_strategy("trainer"), callbacks=callbacks, max_epochs=3, **hardware(), **quiet)
    trainer.fit(model := Classifier(plan))
    weights = [each.tolist() for each in model.parameters()]
    Rank({}, {}).publish({"weights": weights})


class Noisy(L.LightningModule):
    """Has noise on its weights from the hook ``add`` to the hook ``remove``, from the step ``first`` on."""

    def __init__(self, add=None, remove=None, first=0):
        super().__init__()
        self.net, self.add, self.remove, self.first = network(), add, remove, first

    def configure_optimizers(self):
        self.noise = Noise(self.net)
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return DataLoader(list(Stream(dist.get_rank())), batch_size=4)

    def training_step(self, batch, index):
        return self.net(batch).pow(2).mean()

    def reach(self, hook):
        if hook == self.remove:
            self.noise.remove()
        if hook == self.add and self.global_step >= self.first:
            self.noise.add()

    def on_train_batch_start(self, *_):
        self.reach("batch start")

    def on_before_optimizer_step(self, *_):
        self.reach("before update")

    def on_train_batch_end(self, *_):
        self.reach("batch end")


class Manual(Noisy):
    """Optimizes by hand, and calls ``loss.backward()`` from the step ``first`` on."""

    def __init__(self, first):
        super().__init__(first=first)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        loss.backward() if self.global_step >= self.first else self.manual_backward(loss)
        self.optimizers().step()
        self.optimizers().zero_grad()


def fit_each(modules):
    """Fit each module, given by name as a class and its arguments, and publish the fingerprints that it left."""
    line_up()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet.update(enable_model_summary=False, use_distributed_sampler=False)
    sent = {}
    for name, (cls, *arguments) in modules.items():
        trainer = L.Trainer(
            strategy=make_strategy("trainer"), callbacks=[CollGuard()], max_epochs=2, **hardware(), **quiet
        )
        trainer.fit(cls(*arguments))
        sent[name] = codec.encode(Fingerprints(1, monitor.instance.drift.latest.series[-1:]))
    Rank({}, {}).publish(sent)
