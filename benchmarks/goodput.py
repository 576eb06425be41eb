"""One job in real interpreters, struck by kills, errors, hangs and pre-emptions: ``python benchmarks/goodput.py``.

``collguard run`` has default options. Stock Lightning runs under ``torchrun --max-restarts``, with periodic checkpoints
and a shortened timeout. A pre-emption is SIGTERM to the outermost process, and the same command as soon as it has gone.
A step sleeps, so that the two jobs can share a small machine.
"""

import argparse
import collections
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

STEP_SECONDS = 0.25
BATCHES = 400
FAULTS = [
    ("kill", 1),
    ("error", 0),
    ("hang", 1),
    ("pre-emption", 0),
    ("kill", 0),
    ("error", 1),
    ("hang", 0),
    ("pre-emption", 1),
]
STOCK_TIMEOUT = 300
STOCK_SAVES_EVERY = 120


def log(event, **fields):
    with open("events.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")


def train(arm, steps):
    """Be one rank."""
    if os.environ["RANK"] == "0":
        log("launched")
    import lightning as L
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy

    due = {round(steps * (index + 0.7) / (len(FAULTS) + 0.3)): fault for index, fault in enumerate(FAULTS)}

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def training_step(self, batch, index):
            kind, rank = due.get(self.global_step, (None, None))
            if rank == self.global_rank and not (struck := Path(f"struck-{self.global_step}")).exists():
                struck.touch()
                log("fault", kind=kind, step=self.global_step)
                strike(kind)
            time.sleep(STEP_SECONDS)
            return (self.net(batch) - batch[:, :1]).pow(2).mean()

        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                log("step", step=self.global_step)

    L.seed_everything(0)
    settings, last = {"enable_checkpointing": False}, "ckpts/last.ckpt"
    if arm == "stock":
        interval = timedelta(seconds=STOCK_SAVES_EVERY)
        saver = ModelCheckpoint("ckpts", "last", train_time_interval=interval, enable_version_counter=False)
        settings = {"callbacks": [saver], "strategy": DDPStrategy(timeout=timedelta(seconds=STOCK_TIMEOUT))}
    trainer = L.Trainer(accelerator="cpu", devices=2, max_steps=steps, enable_progress_bar=False, **settings)
    loader = torch.utils.data.DataLoader(torch.randn(BATCHES * 16, 32), batch_size=8, shuffle=True)
    trainer.fit(Model(), loader, ckpt_path=last if os.path.exists(last) else None)


def strike(kind):
    if kind == "error":
        raise ValueError("a bad batch")
    if kind == "hang":
        time.sleep(10**6)
    elif kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.kill(int(Path("outermost.pid").read_text()), signal.SIGTERM)


def run(arm, steps):
    """Return the job's events, from its first launch to its end."""
    from harness import jobs

    folder, env = Path(tempfile.mkdtemp(prefix="goodput-")), {**os.environ, **jobs.ENV, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    if arm == "stock":
        restarting = jobs.restarting(20, guarded=False)
        command, env = [*command, *restarting["launcher"]], {**env, **restarting["env"]}
    else:
        runner = [sys.executable, "-m", "lightning_collguard", "run", "--recover", "ckpts"]
        command = [*runner, *command, "--master-addr=127.0.0.1", f"--master-port={jobs.free_port()}"]
    started = time.time()
    with open(folder / "output.log", "w") as output:
        for _ in range(1 + sum(kind == "pre-emption" for kind, _ in FAULTS)):
            script = [os.path.abspath(__file__), "--rank-of", arm, "--steps", str(steps)]
            process = subprocess.Popen([*command, *script], cwd=folder, env=env, stdout=output, stderr=output)
            (folder / "outermost.pid").write_text(str(process.pid))
            code = process.wait()
    assert code == 0, f"see {folder}/output.log"
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [{"event": "begun", "time": started}, *events, {"event": "ended", "time": time.time()}]


def summarise(events):
    stepped = [event for event in events if event["event"] == "step"]
    gaps = sorted(b["time"] - a["time"] for a, b in zip(stepped, stepped[1:], strict=False))  # noqa: RUF007
    wall, kept = events[-1]["time"] - events[0]["time"], stepped[-1]["step"] * gaps[len(gaps) // 2]
    costs = collections.defaultdict(list)
    for fault in (event for event in events if event["event"] == "fault"):
        launch = next(each for each in events if each["event"] == "launched" and each["time"] > fault["time"])
        reached = max(each["step"] for each in stepped if each["time"] < launch["time"])
        later = [each for each in stepped if each["time"] > launch["time"]]
        new = next(each for each in later if each["step"] > reached)
        costs[fault["kind"]].append(f"{new['time'] - fault['time']:.0f} ({new['time'] - later[0]['time']:.0f})")
    return {
        "wall time": f"{wall / 60:.1f} min",
        "share of it in steps that were kept": f"{kept / wall:.1%}",
        "cold start, to the first step": f"{stepped[0]['time'] - events[0]['time']:.0f} s",
        **{f"{kind}: seconds to the next new step (of them redoing steps)": ", ".join(costs[kind]) for kind in costs},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4800)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.rank_of:
        train(settings.rank_of, settings.steps)
        return
    from _shared import show

    arms = ["collguard run", "stock"]
    with ThreadPoolExecutor() as pool:
        first = pool.submit(run, arms[0], settings.steps)
        time.sleep(30)  # so that each cold start has the machine to itself
        columns = [summarise(run(arms[1], settings.steps))]
        columns.insert(0, summarise(first.result()))
    show(["", *arms], [[name, *(column[name] for column in columns)] for name in columns[0]])


if __name__ == "__main__":
    main()
