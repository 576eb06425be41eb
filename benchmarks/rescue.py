"""A rescue beside a normal save of the same state: ``python benchmarks/rescue.py [layers] [--gpu]``.

Rank 1 hangs, and rank 0 waits for it in a collective. Both times include syncing the checkpoint to the disk.
"""

import sys
import time

import lightning as L
import torch
from _shared import show
from torch.distributed.fsdp import fully_shard

from harness import Rank, run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard import guard, recover
from lightning_collguard.recovery.supervisor import Supervisor

WIDTH = 2048


def shard(model, mesh):
    for part in (*model, model):
        fully_shard(part, mesh=mesh["data_parallel"])
    return model


def job(kind, layers):
    settings = {"parallelize_fn": shard} if kind == "fsdp2" else {}
    fabric = L.Fabric(strategy=guard(make_strategy("fabric", kind, **settings), stall_timeout=5), **hardware())
    line_up()
    fabric.launch()
    model = fabric.setup_module(torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers))))
    optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
    handle = recover(fabric, {"model": model, "optimizer": optimizer}, "checkpoints", keep=5)
    saves, rescue, on_gpu = [], Supervisor.rescue_after_verdict, fabric.device.type == "cuda"

    def timed(*arguments):
        before, started = on_gpu and torch.cuda.memory_allocated(fabric.device), time.perf_counter()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(fabric.device)
        outcome = rescue(*arguments)
        grown = on_gpu and torch.cuda.max_memory_allocated(fabric.device) - before
        Rank({}, {}).publish((saves[-1], time.perf_counter() - started, grown, outcome))
        return outcome

    Supervisor.rescue_after_verdict = timed
    for step in range(1, 10):
        loss = model(torch.ones(1, WIDTH, device=fabric.device)).pow(2).mean()
        if (step, fabric.global_rank) == (5, 1):
            time.sleep(1000)
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        handle.step()
        if step in (1, 2):  # the first save also warms up
            started = time.perf_counter()
            handle.save()
            saves.append(time.perf_counter() - started)


if __name__ == "__main__":
    import rescue

    gpu, rows = "--gpu" in sys.argv, []
    layers = next((int(word) for word in sys.argv[1:] if word.isdigit()), 12)
    for kind in ("ddp", "fsdp2"):
        saved, rescued, grown, outcome = run(rescue.job, kind=kind, layers=layers, gpu=gpu, deadline=300).result()
        assert outcome.startswith("rescued step 4"), outcome
        size = f"{3 * 4 * layers * WIDTH**2 / 1e6:.0f} MB"
        rows.append([kind, size, f"{saved:.2f} s", f"{rescued:.2f} s", f"{rescued / saved:.2f}", grown if gpu else ""])
    show(["strategy", "state", "a save", "a rescue", "ratio", "GPU bytes added"], rows)
