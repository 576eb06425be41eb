"""A job under ``Recovery`` or ``recover``, which faults and signals strike at chosen points, each of them once."""

import functools
import os
import pickle
import shutil
import signal
import threading
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import fsspec
import lightning as L
import psutil
import torch
from fsspec.implementations.local import LocalFileSystem
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, TensorDataset

from harness import economy, jobs
from harness.training import hardware, line_up, make_strategy, shard, share_one_gpu
from lightning_collguard import CollGuard, Recovery, ResumableLoader, full_state_dict, guard, recover

BATCHES = 6
"""In an epoch, on each rank."""


class Fault(NamedTuple):
    """``what`` happens to ``rank`` at ``where``, once ``step`` steps have finished. ``rank=None`` is every rank.

    ``where``: ``forward``, ``backward``, ``update`` (inside the optimizer), ``updated`` (before the scheduler),
    ``after`` (the step is complete, and counted), ``validation`` or ``save``. ``what``: see :meth:`Run.strike`.
    """

    what: str
    rank: int | None = 1
    step: int = 4
    where: str = "forward"
    skip: int = 0
    """How many times the point is passed first, as by the batches of a step that accumulates gradients."""
    times: int = 1
    """In how many attempts it strikes."""


class Run:
    """The job's settings, and what one rank has seen of it."""

    kind = "ddp"
    epochs = 2
    accumulate = 1
    optimizers = 1
    workers = 0
    dropout = 0.2
    width = 16
    validates = False
    precision = None
    overflows = None
    """The steps whose gradients are infinite. If this is set, there is a gradient scaler, on a CPU too."""
    own_scaler = False
    """That scaler is in a Fabric's ``state``, and not in its precision plugin."""
    zero = False
    """The optimizer is a ``ZeroRedundancyOptimizer``."""
    plugin = None
    """Makes a ``CheckpointIO``."""
    protected = True
    faults = ()
    dirpath = "ckpts"
    """``{rank}`` in it gives each rank a disk of its own."""
    pause = 0.0
    timeout = 1800
    stall_timeout = None
    checkpoint = None

    def __init__(self, settings):
        self.recovery, self.strategy, self.trainer, self.hooks = {}, {}, {}, {}
        assert all(hasattr(self, name) for name in settings), f"one of {list(settings)} is no setting"
        vars(self).update(settings)
        self.recovery = {"snapshot_every": 1, **self.recovery}  # these jobs are over before a default interval is
        self.rank, self.step, self.owner, self.passed, self.trained = 0, 0, None, {}, []

    def at(self, where):
        if where in self.hooks:
            self.hooks[where](self)
        for index, fault in enumerate(self.faults):
            if (fault.what, fault.where, fault.step) == ("SIGKILL", "forward", self.step) and where == "forward":
                self.await_snapshot(fault)
            if (fault.where, fault.step) == (where, self.step) and fault.rank in (None, self.rank):
                self.passed[index] = self.passed.get(index, 0) + 1
                record = Path(f"struck-{index}-{self.rank}")
                if self.passed[index] == fault.skip + 1 and (
                    not record.exists() or record.stat().st_size < fault.times
                ):
                    with record.open("a") as file:
                        file.write("x")
                    if fault.what == "SIGKILL":
                        self.await_writes(together=fault.rank is None)
                    Path(f"mark-fault-{self.rank}").touch()
                    self.strike(fault.what)

    def await_snapshot(self, fault):
        """Hold the rank that is to die until all have left the snapshot before this step."""
        Path(f"mark-past-{fault.step}-{self.rank}").touch()
        if self.rank == fault.rank:
            world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
            jobs.until(lambda: len(list(Path().glob(f"mark-past-{fault.step}-*"))) >= world, 10, required=False)

    def await_writes(self, together=True):
        """Return on every rank once the checkpoints so far are written, so that a test knows which there are."""
        jobs.until(lambda: not any(each.name == "collguard-checkpoint" for each in threading.enumerate()), 60)
        if together:
            Path(f"mark-written-{self.rank}").touch()
            jobs.until(lambda: len(list(Path().glob("mark-written-*"))) == int(os.environ["JOB_WORLD"]), 60)

    def strike(self, what):
        if what == "raise":
            raise ValueError("bad batch")
        if what == "hang":
            time.sleep(1000)
        elif what == "pause":
            jobs.until(Path("go-on").exists, 60)
        elif what == "mismatch":
            torch.distributed.broadcast(torch.ones(1), src=1 - self.rank)
        elif what == "diverge":
            self.owner.strategy.barrier()
        elif what == "diverge, and copy":
            torch.distributed.all_reduce(lone := torch.ones(8, device=self.owner.strategy.root_device))
            lone.cpu()
        elif what == "assert":
            torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")] += 1
        elif what == "twice":
            self.strike("SIGTERM")
            self.strike("SIGTERM")
        elif what == "group":
            for process in [*psutil.Process().children(), psutil.Process()]:
                process.terminate()
        elif what == "SIGTERM, then slow":
            self.strike("SIGTERM")
            time.sleep(1000)
        else:
            os.kill(os.getpid(), getattr(signal, what))

    def make_model(self):
        torch.manual_seed(0)
        norm = torch.nn.BatchNorm1d if self.kind == "ddp" else torch.nn.LayerNorm
        layers = [torch.nn.Linear(8, self.width), norm(self.width), torch.nn.Dropout(self.dropout)]
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(self.width, 1))
        return self.model

    def make_optimizers(self, model):
        parameters = list(model.parameters())
        parts = [parameters[index :: self.optimizers] for index in range(self.optimizers)]
        make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam) if self.zero else None
        optimizers = [(make or torch.optim.Adam)(part, lr=0.01) for part in parts]
        optimizers[0].register_step_post_hook(lambda *_: self.at("update"))  # before Recovery's own hook
        return optimizers, torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.9)

    def make_loader(self):
        size = BATCHES * self.accumulate * 4 * int(os.environ["JOB_WORLD"])
        data = torch.randn(size, 8, generator=torch.Generator().manual_seed(1))
        return DataLoader(TensorDataset(data), batch_size=4, shuffle=True, num_workers=self.workers)

    def loss(self, model, batch):
        self.at("forward")
        time.sleep(self.pause)
        output = model(batch[0])
        output.register_hook(lambda _: self.at("backward"))
        loss = (output.float() - batch[0][:, :1]).pow(2).mean()
        return loss * torch.inf if self.step in (self.overflows or ()) else loss

    def make_scaler(self):
        return torch.amp.GradScaler(os.environ["JOB_DEVICE"], init_scale=64, growth_interval=2)

    def choose_precision(self, plugins):
        """Return the argument of Fabric or Trainer, given its module of plugins."""
        if self.overflows is None or self.own_scaler:
            return {"precision": self.precision}
        return {"plugins": [plugins.MixedPrecision("16-mixed", os.environ["JOB_DEVICE"], self.make_scaler())]}

    def stepped(self):
        self.step += 1
        self.trained.append(self.step)

    def finish(self, model, optimizer):
        weights = full_state_dict(model, rank0_only=False)
        names = [name for name in weights if "running" not in name]  # each rank has BatchNorm statistics of its own
        result = {"weights": [weights[name].tolist() for name in names], "lr": optimizer.param_groups[0]["lr"]}
        result["buffers"] = [weights[name].tolist() for name in weights if name not in names]
        result.update(step=self.step, trained=self.trained)
        Path(f"result-{self.rank}").write_bytes(pickle.dumps(result))


class Bucket(LocalFileSystem):
    """Serves ``bucket://name`` from the job's folder. Like an object store, it cannot rename."""

    protocol = "bucket"
    local_file = False

    def __init__(self, **settings):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("bucket://"))

    def mv(self, *arguments, **keywords):
        raise NotImplementedError


def train(api="trainer", **settings):
    """Run on each rank. ``settings`` override the attributes of :class:`Run`."""
    run = Run(settings)
    torch.set_num_threads(1)
    economy.prepare()
    share_one_gpu()
    fsspec.register_implementation(Bucket.protocol, Bucket)
    run.dirpath = run.dirpath.format(rank=os.environ.get("RANK"))
    run.at("before")
    strategy = make_strategy(api, run.kind, run.timeout, **run.strategy)
    if run.kind == "fsdp" and os.environ["JOB_DEVICE"] == "cpu":
        _allow_on_cpu(strategy)
    if run.plugin is not None:
        strategy.checkpoint_io = run.plugin()
    line_up()
    if api == "fabric":
        if run.protected and (run.stall_timeout or run.strategy.get("start_method")):
            strategy = guard(strategy, stall_timeout=run.stall_timeout)
        L.Fabric(strategy=strategy, **run.choose_precision(L.fabric.plugins), **hardware()).launch(_fabric_loop, run)
        return
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, **run.trainer}
    callbacks = [Counter(), *settings.pop("callbacks", ())]
    if run.protected:
        callbacks += [CollGuard(stall_timeout=run.stall_timeout)] * bool(run.stall_timeout)
        callbacks += [Recovery(run.dirpath, **run.recovery)]
    if run.optimizers == 1:
        settings["accumulate_grad_batches"] = run.accumulate
    settings.update(hardware(), num_sanity_val_steps=0, limit_val_batches=None if run.validates else 0)
    settings.update(run.choose_precision(L.pytorch.plugins))
    settings.update(strategy=strategy, max_epochs=run.epochs, enable_model_summary=False)
    L.Trainer(callbacks=callbacks, **settings).fit(Module(run), ckpt_path=run.checkpoint)


def _allow_on_cpu(strategy):
    """Lightning refuses its own FSDP class on CPU. It also gives FSDP its device's index, and a CPU has none."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    strategy.__class__ = type("OnCpu", (type(strategy),), {})
    original = FullyShardedDataParallel.__init__

    def on_cpu(self, *arguments, **keywords):
        original(self, *arguments, **{**keywords, "device_id": torch.device("cpu")})

    FullyShardedDataParallel.__init__ = on_cpu


def _fabric_loop(fabric, run):
    run.owner, run.rank = fabric, fabric.global_rank
    model = fabric.setup_module(run.make_model())
    optimizers, schedule = run.make_optimizers(model)
    optimizers = [fabric.setup_optimizers(optimizer) for optimizer in optimizers]
    loader = fabric.setup_dataloaders(run.make_loader())
    loader = ResumableLoader(loader) if run.protected else loader
    torch.manual_seed(run.rank)
    state = {"model": model, "schedule": schedule, "loader": loader, "step": 0, "batches": 0}
    state.update({f"optimizer {index}": optimizer for index, optimizer in enumerate(optimizers)})
    if run.own_scaler:
        scaler = state["scaler"] = run.make_scaler()
    if run.protected:
        run.handle = recover(fabric, state, run.dirpath, **run.recovery)
        save = fabric.strategy.save_checkpoint
        fabric.strategy.save_checkpoint = lambda *arguments, **keywords: (run.at("save"), save(*arguments, **keywords))
    run.step, run.state = state["step"], state
    for _ in range(loader.epoch if run.protected else 0, run.epochs):
        for batch in loader:
            loss = run.loss(model, batch)
            fabric.backward(scaler.scale(loss) if run.own_scaler else loss)
            state["batches"] += 1
            if state["batches"] % run.accumulate:
                continue
            for optimizer in optimizers:
                if run.own_scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    optimizer.step()
                optimizer.zero_grad()
                run.at("updated")
            schedule.step()
            state["step"] += 1
            run.stepped()
            run.at("after")
        if run.validates:
            run.at("validation")
            fabric.all_reduce(torch.rand(1))
    run.finish(model, optimizers[0])


class Counter(L.Callback):
    """Has a state that changes in each batch."""

    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]

    def on_train_end(self, trainer, module):
        assert self.batches == module.run.step * module.run.accumulate, (self.batches, module.run.step)


class Module(L.LightningModule):
    def __init__(self, run=None):
        super().__init__()
        self.run = run = run or Run({})
        self.net = run.make_model()
        self.automatic_optimization = run.optimizers == 1

    def setup(self, stage):
        self.run.owner, self.run.rank = self.trainer, self.global_rank
        torch.manual_seed(self.global_rank)

    def configure_model(self):
        if self.run.kind == "fsdp2" and not hasattr(self.net, "unshard"):
            shard(self.net, self.device_mesh)

    def configure_optimizers(self):
        optimizers, schedule = self.run.make_optimizers(self.trainer.model)
        return optimizers, [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        return self.run.make_loader()

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.ones(8 * self.trainer.world_size, 8)), batch_size=4)

    def on_train_start(self):
        self.run.step = self.global_step // self.run.optimizers

    def training_step(self, batch, index):
        loss = self.run.loss(self.net, batch)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
            self.run.at("updated")
        self.lr_schedulers().step()

    def lr_scheduler_step(self, scheduler, metric):
        self.run.at("updated")
        scheduler.step()

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % self.run.accumulate == 0:
            self.run.stepped()
            self.run.at("after")

    def validation_step(self, batch, index):
        self.run.at("validation")
        self.log("checked", self.net(batch[0]).mean() + torch.rand((), device=self.device), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        self.run.at("save")

    def on_train_end(self):
        self.run.finish(self.net, self.trainer.optimizers[0])


_SHAPE_THE_RESULT = (
    "api",
    "world",
    "gpu",
    "kind",
    "epochs",
    "accumulate",
    "optimizers",
    "dropout",
    "validates",
    "precision",
    "overflows",
    "own_scaler",
    "width",
    "zero",
)


@functools.cache
def _unbroken(**settings):
    """pytest's workers share the results, in the zygote's folder."""
    shared = os.environ.get("ZYGOTE_FOLDER")
    path = shared and Path(shared, f"unbroken-{zlib.crc32(repr(settings).encode())}")
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    job = jobs.run(train, protected=False, **settings).finished()
    if path:
        os.replace(shutil.copy(job.folder / "result-0", f"{path}-{os.getpid()}"), path)
    return job.result()


class Attempts:
    """Starts the same command again and again, in one folder."""

    def __init__(self, folder, **settings):
        self.folder, self.settings = folder, {"api": "trainer", "world": 2, **settings}

    def start(self, **changes):
        for incident in self.folder.rglob("incident-*.json"):
            incident.unlink()
        return jobs.start(train, folder=self.folder, **{**self.settings, **changes})

    def run(self, **changes):
        return self.start(**changes).wait()

    def checkpoints(self, dirpath="ckpts"):
        """Return the names in ``dirpath``, as ``4-stop``."""
        names = sorted(path.stem.split("-", 2) for path in (self.folder / dirpath).glob("*.ckpt"))
        return [f"{int(step)}-{kind}" for _, step, kind in names]

    def saved_steps(self):
        """Return the step of each checkpoint, lowest first."""
        return [int(name.partition("-")[0]) for name in self.checkpoints()]

    def unbroken(self):
        """Return the result of the same job without this package, and with no fault."""
        names = [name for name in _SHAPE_THE_RESULT if name in self.settings]
        return _unbroken(**{name: self.settings[name] for name in names})

    def goes_on_from(self, step, **changes):
        """Assert that the next attempt trains the steps after ``step``, and ends as the unbroken run does."""
        # Snapshots are most of a job's CPU time, and this attempt needs none.
        recovery = {"snapshot_every": 1000, **self.settings.get("recovery", {})}
        job = self.run(**{"recovery": recovery, **changes}).finished()
        result, expected = job.result(), self.unbroken()
        assert "Traceback" not in job.output, job.gist
        assert result["trained"] == expected["trained"][step:], job.gist
        assert (result["weights"], result["lr"]) == (expected["weights"], expected["lr"]), job.gist
        assert result["buffers"] == expected["buffers"], job.gist
        return job
