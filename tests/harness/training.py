"""A tiny job, the same in Trainer and Fabric, that calls a scenario's hooks."""

import os
import pickle
import re
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import torch
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies as trainer_strategies
from torch.utils.data import DataLoader, TensorDataset

from harness.jobs import nccl_host
from lightning_collguard import CollGuard, guard

_SOURCES = [path for folder in ("tests", "benchmarks") for path in (Path(__file__).parents[2] / folder).rglob("*.py")]
_READ = {
    name for path in _SOURCES for name in re.findall(r'\b(?:rank|job)\.(?:call\(")?(\w+)', path.read_text("utf-8"))
}
"""The hooks that some job calls, and the settings that some hook reads."""


class Rank:
    """What a hook is given: the job, as one of its ranks sees it."""

    def __init__(self, hooks, settings):
        self.hooks, self.step = hooks, 0
        self.fabric = self.trainer = self.model = self.loader = self.loss = None
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ["JOB_WORLD"])
        self.notes = {}
        vars(self).update(settings)

    @property
    def strategy(self):
        return (self.fabric or self.trainer).strategy

    @property
    def device(self):
        return self.strategy.root_device

    def at(self, step, *ranks):
        return self.step == step and (not ranks or self.rank in ranks)

    def mark(self, name="fault"):
        Path(f"mark-{name}-{self.rank}").touch()

    def strikes(self, step=4):
        """Whether the fault is due here and now, on one of the scenario's ``guilty`` ranks."""
        if due := self.at(step, *self.guilty):
            self.mark()
        return due

    def save(self, path="model.ckpt"):
        if self.fabric:
            self.fabric.save(path, {"model": self.model, "step": self.step})
        else:
            self.trainer.save_checkpoint(path)

    def call(self, hook, *arguments):
        return self.hooks[hook](self, *arguments) if hook in self.hooks else None

    def finish(self, model):
        local = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
        self.publish({"weights": [p.detach().cpu().tolist() for p in local], "steps": self.step, **self.notes})

    def publish(self, result):
        Path(f"result-{self.rank}").write_bytes(pickle.dumps(result))


def line_up():
    """A short timeout also bounds the rendezvous, so the ranks must reach that together."""
    if "RANK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        if os.environ["JOB_DEVICE"] == "cuda":
            torch.ones(8, 8, device="cuda").mm(torch.ones(8, 8, device="cuda")).sum().item()
        Path(f"ready-{os.environ['RANK']}").touch()
        while len(list(Path().glob("ready-*"))) < int(os.environ["JOB_WORLD"]):
            time.sleep(0.01)


def share_one_gpu():
    """Make each of torchrun's ranks a node of its own, which lets NCCL put several on one device."""
    if os.environ["JOB_DEVICE"] == "cuda" and "TORCHELASTIC_RUN_ID" in os.environ:
        rank = os.environ["RANK"]
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=rank, JOB_NODES=os.environ["JOB_WORLD"])
        os.environ.update(nccl_host(rank))


def hardware():
    nodes = int(os.environ.get("JOB_NODES", 1))
    return {
        "accelerator": os.environ["JOB_DEVICE"],
        "devices": int(os.environ["JOB_WORLD"]) // nodes,
        "num_nodes": nodes,
    }


def make_strategy(api, kind="ddp", timeout=1800, **settings):
    module = fabric_strategies if api == "fabric" else trainer_strategies
    settings["timeout"] = timedelta(seconds=timeout)
    if kind == "fsdp":
        return module.FSDPStrategy(auto_wrap_policy={torch.nn.Linear}, **{"state_dict_type": "full", **settings})
    if kind == "fsdp2":
        settings.update(data_parallel_size=int(os.environ["JOB_WORLD"]), tensor_parallel_size=1)
        return module.ModelParallelStrategy(**({"parallelize_fn": shard} | settings if api == "fabric" else settings))
    if kind == "deepspeed":
        return module.DeepSpeedStrategy(stage=2, **settings)
    return module.DDPStrategy(**settings)


def shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in (model[0], model[-1], model):
        fully_shard(part, mesh=mesh["data_parallel"])
    return model


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))


def make_loader(rank):
    # DeepSpeed asks for the loader while the GPU is the default device.
    data = torch.randn(rank.steps * rank.world * 2, 8, generator=torch.Generator().manual_seed(1), device="cpu")
    own = rank.call("data")
    return DataLoader(TensorDataset(data), batch_size=2) if own is None else own


def train(api="fabric", *, kind="ddp", guarded=True, timeout=1800, options=None, strategy=None, trainer=None, **rest):
    """Callables among ``rest`` are hooks, and the others become attributes of the :class:`Rank`.

    The hooks, in order: ``before``, ``data``, ``start``, ``step`` (before backward; ``False`` skips that), ``after``
    (each step; ``False`` leaves the loop), ``epoch_end`` and ``end``. ``make_module`` returns another model, and
    ``configure`` more arguments for the Trainer.
    """
    assert rest.keys() <= _READ, f"nothing uses {rest.keys() - _READ}, so that may be mistyped"
    hooks = {name: value for name, value in rest.items() if callable(value)}
    defaults = {
        "steps": 10,
        "epochs": 1,
        "pause": 0.0,
        "guilty": [1],
        "checkpoint": None,
        "kind": kind,
        "own_sampler": False,
    }
    rank = Rank(hooks, {**defaults, **{name: value for name, value in rest.items() if name not in hooks}})
    torch.set_num_threads(1)
    rank.call("before")
    chosen, options = make_strategy(api, kind, timeout, **(strategy or {})), options or {}
    if guarded in ("strategy", "both") or (guarded and api == "fabric"):
        chosen = guard(chosen, **options)
    line_up()
    if api == "fabric":
        L.Fabric(strategy=chosen, **hardware()).launch(_fabric_loop, rank)
        return
    settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, **(trainer or {})}
    settings.update(rank.call("configure") or {})
    settings["callbacks"] = [*settings.get("callbacks", []), *[CollGuard(**options)] * (guarded in (True, "both"))]
    fitter = L.Trainer(strategy=chosen, max_epochs=rank.epochs, enable_model_summary=False, **hardware(), **settings)
    fitter.fit(rank.call("make_module") or Module(rank), ckpt_path=rank.checkpoint)
    if rank.trainer is not None:  # not in a process that only launched the ranks
        rank.call("end")


def _fabric_loop(fabric, rank):
    rank.fabric, rank.rank = fabric, fabric.global_rank
    if rank.kind == "deepspeed":  # it takes the two only together
        rank.model, optimizer = fabric.setup(model := make_model(), torch.optim.Adam(model.parameters()))
    else:
        rank.model = fabric.setup_module(rank.call("make_module") or make_model())
        optimizer = fabric.setup_optimizers(torch.optim.SGD(rank.model.parameters(), lr=0.01))
    rank.optimizer = optimizer
    rank.loader = fabric.setup_dataloaders(make_loader(rank), use_distributed_sampler=not rank.own_sampler)
    batches = rank.call("start")
    for _ in range(rank.epochs):
        for (batch,) in batches or rank.loader:
            rank.loss = rank.model(batch).pow(2).mean()
            time.sleep(rank.pause)
            if rank.call("step") is not False:
                fabric.backward(rank.loss)
                optimizer.step()
                optimizer.zero_grad()
            rank.step += 1
            if rank.call("after") is False:
                break
        batches = None
        rank.call("epoch_end")
    rank.finish(rank.model)
    rank.call("end")


class Module(L.LightningModule):
    def __init__(self, rank):
        super().__init__()
        self.job, self.net = rank, make_model()

    def prepare_data(self):
        self.job.call("prepare")

    def setup(self, stage):
        self.job.trainer, self.job.rank, self.job.model = self.trainer, self.global_rank, self

    def configure_model(self):
        if self.job.kind == "fsdp2" and not hasattr(self.net, "unshard"):
            shard(self.net, self.device_mesh)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return make_loader(self.job)

    test_dataloader = train_dataloader

    def on_train_start(self):
        self.job.step = self.global_step
        self.job.call("start")

    def training_step(self, batch, index):
        self.job.loss = self.net(batch[0]).pow(2).mean()
        time.sleep(self.job.pause)
        return None if self.job.call("step") is False else self.job.loss

    def on_train_batch_end(self, *_):
        self.job.step += 1
        self._leaving = self.job.call("after") is False

    def on_train_batch_start(self, *_):
        return -1 if vars(self).pop("_leaving", False) else None

    def test_step(self, batch, index):
        self.log("loss", self.net(batch[0]).mean(), sync_dist=True)

    def on_train_epoch_end(self):
        self.job.call("epoch_end")

    def on_train_end(self):
        self.job.finish(self)
