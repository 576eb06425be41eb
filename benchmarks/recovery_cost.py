"""What ``Recovery`` costs: ``python benchmarks/recovery_cost.py saves|steps|memory [--layers 24] [--seconds 40]``.

``saves``: how long a save holds training up, beside the other ways to save, in one run of one rank.
``steps``: what it adds to a launch-bound step, with the guard off. Stretches with and without it alternate.
``memory``: the host memory that snapshots take. With ``--limit``, in a cgroup of that many GB, which takes root.
It uses a GPU if there is one.
"""

import argparse
import os
import random
import statistics
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from _shared import show
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from overhead import QUIET, Endless, slowdown
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from harness import Rank, run
from harness.training import hardware, make_strategy
from lightning_collguard import Recovery, ResumableLoader, recover
from lightning_collguard._internals.compat.patches import wrap
from lightning_collguard.recovery.saving.saves import Saver

ON_GPU = torch.cuda.device_count() > 0
STRETCH = 4


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Transformer(L.LightningModule):
    def __init__(self, width, layers, kind="ddp"):
        super().__init__()
        self.kind, self.width, self.layers, self.net = kind, width, layers, None

    def configure_model(self):
        with torch.device("cuda" if ON_GPU else "cpu"):
            layer = torch.nn.TransformerEncoderLayer(self.width, 4, 4 * self.width, batch_first=True)
            self.net = torch.nn.TransformerEncoder(layer, self.layers, enable_nested_tensor=False)
        for part in (*self.net.layers, self.net) if self.kind == "fsdp2" else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-5)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1000), "interval": "step"}]

    def training_step(self, batch):
        return self.net(batch).pow(2).mean()

    def train_dataloader(self):
        return DataLoader(Endless(torch.randn(32 if ON_GPU else 1, self.width)), 4)


class Script(L.Callback):
    """Advances a generator after each batch. Its result is the job's."""

    def __init__(self, script):
        self.script, self.steps = script, None

    def on_train_batch_end(self, trainer, *_):
        self.steps = self.steps or self.script(trainer)
        try:
            next(self.steps)
        except StopIteration as end:
            Rank({}, {}).publish(end.value)
            os._exit(0)  # with no final save


def fit(script, module, **options):
    recovery = Recovery("ckpts", keep=1, **options)
    strategy = make_strategy("trainer", module.kind)
    callbacks = [Script(lambda trainer: script(trainer, recovery._fit.supervisor)), recovery]
    L.Trainer(strategy=strategy, callbacks=callbacks, max_steps=-1, max_epochs=-1, **hardware(), **QUIET).fit(module)


def state_of(trainer):
    optimizer = trainer.optimizers[0]
    tensors = [*trainer.model.parameters(), *(each for own in optimizer.state.values() for each in own.values())]
    return [(each.to_local() if hasattr(each, "to_local") else each).detach() for each in tensors if each.dim()]


def time_saves(trainer, supervisor):
    """Each way to save: the longest step's excess, and the excess of all steps until the file is written."""

    def timed(start, is_over=lambda _: True):
        usual = []
        for _ in range(10):
            began = now()
            yield
            usual.append(now() - began)
        began, excess, usual = now(), [], statistics.median(usual)
        handle = start()
        while len(excess) < 2 or not is_over(handle):
            yield
            excess.append((ended := now()) - began - usual)
            began = ended
        return max(excess[:2]), sum(excess)

    def by_plugin():
        trainer.strategy.checkpoint_io = plugin = AsyncCheckpointIO(TorchCheckpointIO())
        trainer.save_checkpoint("other.ckpt")
        trainer.strategy.checkpoint_io = TorchCheckpointIO()
        return plugin._executor.submit(int)

    def by_dcp():
        state = dict(zip("mo", get_state_dict(trainer.model, trainer.optimizers[0]), strict=True))
        return dcp.async_save(state, checkpoint_id="other-dcp", process_group=on_cpu)

    def ours():
        supervisor._agreement.ask(save=True)

    def is_written(_):
        return supervisor._saver.writer.busy_with is None

    yield
    tensors, found, on_cpu = state_of(trainer), {}, torch.distributed.new_group(backend="gloo")
    size = sum(each.nbytes for each in tensors)
    copies = [torch.empty_like(each, device="cpu", pin_memory=ON_GPU) for each in tensors]
    limits = []
    for _ in range(3):
        began = now()
        torch._foreach_copy_(copies, tensors, non_blocking=True)
        limits.append(now() - began)
    found["one copy to pinned memory"] = (min(limits), min(limits))
    found["Recovery's first snapshot, with its buffer"] = yield from timed(
        lambda: supervisor._agreement.ask(snapshot=True)
    )
    for number in range(3):
        found[f"Recovery's save {number + 1}"] = yield from timed(ours, is_written)
    found["ModelCheckpoint"] = yield from timed(lambda: trainer.save_checkpoint("other.ckpt"))
    if trainer.lightning_module.kind == "ddp":  # the sharding strategies bypass it
        found["AsyncCheckpointIO"] = yield from timed(by_plugin, lambda future: future.done())
    found["dcp.async_save"] = yield from timed(by_dcp, lambda future: future.done())
    return size, found


def saves(kind, layers):
    fit(time_saves, Transformer(1024 if ON_GPU else 256, layers, kind), snapshot_every=10**9)


def alternate(turn, seconds):
    """Yield for each step. Return pairs of times with and without, and the share of time that snapshots took."""
    spent, chance, pairs = [], random.Random(0), []

    def timed_save(save, *arguments):
        began = now()
        outcome = save(*arguments)
        spent.append(now() - began)
        return outcome

    for _ in range(100):
        yield
    wrap(Saver, "save", timed_save)
    started = now()
    while now() < started + seconds:
        times = {}
        for is_on in chance.sample([True, False], 2):
            turn(is_on)
            yield
            began, before = now(), sum(spent)
            for _ in range(STRETCH):
                yield
            times[is_on] = (now() - began - (sum(spent) - before)) / STRETCH
        pairs.append((times[True], times[False]))
    return pairs, sum(spent) / (now() - started), len(spent)


def steps(api, seconds):
    module = Transformer(256 if ON_GPU else 8, 12)
    if api == "trainer":
        return fit(lambda trainer, _: alternate(trainer_switch(trainer), seconds), module)
    fabric = L.Fabric(strategy=make_strategy("fabric"), **hardware())
    fabric.launch()
    module.configure_model()
    (optimizer,), (schedule,) = module.configure_optimizers()
    model, optimizer = fabric.setup(module.net, optimizer)
    loader = fabric.setup_dataloaders(module.train_dataloader())
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule["scheduler"],
        "loader": ResumableLoader(loader),
    }
    updates = recover(fabric, state, "ckpts")._loop._updates
    hook, iterators = torch.compiler.disable(updates._after_step), {True: iter(state["loader"]), False: iter(loader)}
    batches = iterators[True]

    def turn(is_on):
        nonlocal batches
        batches = iterators[is_on]
        updates.close()
        if is_on:
            updates._undo.enter_context(register_optimizer_step_post_hook(hook))
            updates._undo.callback(wrap(torch.autograd, "backward", updates._around_backward))

    script = Script(lambda _: alternate(turn, seconds))
    while True:
        fabric.backward(model(next(batches)).pow(2).mean())
        optimizer.step()
        optimizer.zero_grad()
        state["schedule"].step()
        script.on_train_batch_end(None)


def trainer_switch(trainer):
    """Return a function that switches the callbacks, the loop's listeners and the loader's tracker on or off."""
    slot, combined = trainer.fit_loop.epoch_loop, trainer.fit_loop._combined_loader._iterator
    on = (type(slot), trainer.callbacks, combined.iterators)
    off = (type(slot).__bases__[-1], trainer.callbacks[:1], [iter(trainer.train_dataloader)])

    def turn(is_on):
        slot.__class__, trainer.callbacks, combined.iterators = on if is_on else off

    return turn


def watch_memory(trainer, supervisor):
    def resident():
        fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))

    def sample():
        while True:
            peaks.append(resident())
            time.sleep(0.02)

    for _ in range(3):
        yield
    before, peaks, on_device = resident(), [], ON_GPU and torch.cuda.max_memory_allocated()
    threading.Thread(target=sample, daemon=True).start()
    supervisor._agreement.ask(save=True)
    yield
    yield
    supervisor._saver.writer.wait(600)
    added = ON_GPU and torch.cuda.max_memory_allocated() - on_device
    size, mode = sum(each.nbytes for each in state_of(trainer)), supervisor._saver.why_blocking or "snapshots"
    return size, resident() - before, max(peaks) - before, int(added), mode, len(list(Path("ckpts").glob("*.ckpt")))


def memory(layers, cgroup):
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text(str(os.getpid()))
    fit(watch_memory, Transformer(1024 if ON_GPU else 512, layers), snapshot_every=10**9)


@contextmanager
def cgroup_of(gigabytes):
    """Give a new cgroup inside this process's own, with a limit on its memory."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    folder = Path("/sys/fs/cgroup", *(["memory", own["memory"][1:]] if "memory" in own else [own[""][1:]]), "collguard")
    folder.mkdir()
    try:
        (folder / ("memory.limit_in_bytes" if "memory" in own else "memory.max")).write_text(str(int(gigabytes * 1e9)))
        yield str(folder)
    finally:
        folder.rmdir()


def main():
    import recovery_cost

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["saves", "steps", "memory"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--limit", type=float)
    settings = parser.parse_args()
    job = {"world": 1, "gpu": ON_GPU, "deadline": 500}
    if settings.what == "saves":
        for kind in ("ddp", "fsdp2"):
            size, found = run(recovery_cost.saves, kind=kind, layers=settings.layers, **job).finished().result()
            limit = found["one copy to pinned memory"][0]
            rows = [[name, f"{held:.3f}", f"{held / limit:.1f}", f"{all:.3f}"] for name, (held, all) in found.items()]
            show([f"{kind}, {size / 1e9:.1f} GB", "holds up, s", "copies", "with the write, s"], rows)
    elif settings.what == "steps":
        rows, job["env"] = [], {"COLLGUARD_DISABLE": "1"}
        for api in ("trainer", "fabric"):
            pairs, share, count = run(recovery_cost.steps, api=api, seconds=settings.seconds, **job).finished().result()
            step = f"{1000 * np.mean(pairs, axis=0)[1]:.1f} ms"
            rows.append([api, step, slowdown(pairs), slowdown(pairs, 0.2), f"{share:.2%} ({count})"])
        show(["api", "step", "each step adds", "middle 60%", "snapshots add (how many)"], rows)
    else:
        with cgroup_of(settings.limit) if settings.limit else nullcontext() as cgroup:
            *sizes, mode, files = run(recovery_cost.memory, layers=settings.layers, cgroup=cgroup, **job).result()
        header = ["state, GB", "host memory kept", "at the peak", "GPU memory", "saves by", "files"]
        show(header, [[*(f"{size / 1e9:.2f}" for size in sizes), mode, files]])


if __name__ == "__main__":
    main()
