"""Lightning's and torch's own features behave under the guard as they do without it."""

import fcntl
import logging
import os
import pty
import signal
import struct
import subprocess
import termios
import time
from contextlib import suppress
from pathlib import Path

import lightning as L
import psutil
import pyte
import pytest
import rich
import torch
import torch.distributed._functional_collectives as functional
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from packaging.version import Version
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.utils import counters

from harness import Rank, run, start, train
from harness.abilities import needs_gloo_recorder
from harness.jobs import until
from harness.training import Module, hardware, line_up, make_model, make_strategy, shard
from lightning_collguard import ExactResume, guard, phase


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = make_model()

    def forward(self, batch):
        return self.layers(batch).relu()


class Reducing(Network):
    def forward(self, batch):
        total = functional.wait_tensor(functional.all_reduce(batch, "sum", torch.distributed.group.WORLD))
        return super().forward(batch + total)


def shard_layers(model, mesh):
    shard(model.layers, mesh)
    return model


def compiled(what, kind, guarded):
    """``what`` is compiled: the LightningModule, a model before or after Fabric's set-up, or Fabric's whole step.

    ``"graph"``: a model with a collective, as one graph. ``"replayed"``: a model, as CUDA graphs.
    """
    rank = Rank({}, {"steps": 130, "kind": kind, "pause": 0})
    sharding = {"parallelize_fn": shard_layers} if kind == "fsdp2" else {}
    strategy = make_strategy("trainer" if what == "module" else "fabric", kind, **sharding)
    strategy = guard(strategy) if guarded else strategy
    backend = "inductor" if os.environ["JOB_DEVICE"] == "cuda" else "aot_eager"
    line_up()
    if what == "module":
        model = Plain(rank)
        trainer = L.Trainer(strategy=strategy, max_epochs=1, barebones=True, **hardware())
        trainer.fit(torch.compile(model, backend=backend))
    else:
        fabric = L.Fabric(strategy=strategy, **hardware())
        fabric.launch()
        model = Reducing() if what == "graph" else Network()
        if what == "graph":
            model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
        model = torch.compile(model, backend=backend) if what == "before" else model
        model = torch.compile(model, mode="reduce-overhead") if what == "replayed" else model
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=0.01))
        model = torch.compile(model, backend=backend) if what == "after" else model

        def step(batch):
            fabric.backward(model(batch).pow(2).mean())
            optimizer.step()
            optimizer.zero_grad()

        step = torch.compile(step, backend=backend) if what == "step" else step
        for rank.step in range(rank.steps):  # noqa: B020
            step(torch.full((2, 8), rank.step / 100, device=fabric.device))
    rank.notes["graphs"] = counters["stats"]["unique_graphs"]
    rank.notes["traced"] = [str(code()) for code in input_codes.seen if "lightning_collguard/" in str(code())]
    rank.finish(model)


class Plain(Module):
    def training_step(self, batch, index):
        return self.net(batch[0]).pow(2).mean()


COMPILED = [*((what, "ddp") for what in ("module", "before", "after", "step", "graph")), ("after", "fsdp2")]


@pytest.mark.parametrize(
    ("what", "kind", "gpu"),
    [
        *(pytest.param(*case, False, id="-".join([*case, "gloo"])) for case in COMPILED),
        *(
            pytest.param(*case, True, id="-".join([*case, "nccl"]), marks=pytest.mark.gpu)
            for case in [*COMPILED, ("before", "fsdp"), ("replayed", "ddp")]
        ),
    ],
)
@pytest.mark.sampled(6)
def test_torch_compile_traces_the_same_code_to_the_same_graphs_and_weights(what, kind, gpu):
    jobs = [start(compiled, what=what, kind=kind, guarded=each, gpu=gpu, deadline=240) for each in (True, False)]
    guarded, plain = (job.wait().finished(quiet=True) for job in jobs)
    assert guarded.result() == plain.result() and plain.result()["graphs"]
    assert guarded.report("stragglers.json")["step"] == 130
    assert "recompile_limit" not in guarded.output and "lightning_collguard/" not in guarded.output


class SlowInBackground(L.fabric.plugins.TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        time.sleep(2.5)
        super().save_checkpoint(checkpoint, path)


def writes_slowly_in_the_background(rank):
    rank.strategy.checkpoint_io = AsyncCheckpointIO(SlowInBackground())


def test_async_checkpoints_raise_no_alarm_and_resume_exactly(tmp_path):
    def job(**settings):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
        trainer = {"callbacks": [ExactResume(), saver], "enable_checkpointing": True}
        return run(train, api="trainer", trainer=trainer, timeout=3, **settings).finished(quiet=True)

    whole = job(start=writes_slowly_in_the_background)
    # Lightning 2.4 does not copy the weights that its thread is to write, so only the batches can be compared.
    resumed = job(checkpoint=str(tmp_path / "step=4.ckpt"))
    assert "4 batches skipped by index" in resumed.output and resumed.result()["steps"] == whole.result()["steps"]
    assert Version(L.__version__) < Version("2.6") or resumed.result()["weights"] == whole.result()["weights"]


def on_a_terminal(bar, **settings):
    """Rank 0's screen is published as its user would have seen it."""
    if os.environ["RANK"] == "0":
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 200, 150, 0, 0))
        os.environ.update(TERM="xterm", COLUMNS="150", LINES="200")
        subprocess.Popen(["sh", "-c", "exec cat > screen 2> /dev/null"], stdin=screen)
        for descriptor in (1, 2):
            os.dup2(terminal, descriptor)
        rich.reconfigure()
        logging.disable(logging.INFO)  # Lightning's own messages break into its bars
    train("trainer", trainer={"callbacks": [bar()], "enable_progress_bar": True}, **settings)


def naps_then_works(rank):
    if rank.at(3, 1):
        time.sleep(3)
    if rank.at(6):
        with phase("tokenize", total=30) as progress:
            for _ in range(30):
                time.sleep(0.1)
                progress.advance()


RICH_WORKS = pytest.mark.skipif(
    Version(L.__version__) < Version("2.5.3"), reason="this Lightning's bar fails with today's rich"
)


@pytest.mark.parametrize("bar", [TQDMProgressBar, pytest.param(RichProgressBar, marks=RICH_WORKS)])
def test_a_progress_bar_stays_whole_beside_a_warning_and_a_live_table(bar):
    job = run(on_a_terminal, bar=bar, step=naps_then_works, options={"warn_after": 1}).finished()
    screen, written = pyte.Screen(150, 200), (job.folder / "screen").read_bytes().decode()
    pyte.Stream(screen).feed(written)
    lines = [line.rstrip() for line in screen.display]
    bars = [line for line in lines if "Epoch 0" in line]
    assert len(bars) == 1 and bars[0].startswith("Epoch 0") and "10/10" in bars[0], lines
    assert any(line.startswith("collguard: rank 1 stalled at step 3") for line in lines), lines
    assert "tokenize" in written and not any("ETA" in line and "rate" in line for line in lines), lines


def under_slurm(guarded, signalled):
    """Lightning reads SLURM's variables, and calls the ``scontrol`` that it finds on the path."""
    rank = os.environ["RANK"]
    os.environ.update(SLURM_JOB_ID="77", SLURM_NTASKS="2", SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0")
    os.environ.update(SLURM_JOB_NAME="train", SLURM_NTASKS_PER_NODE="2")
    settings = {"plugins": [SLURMEnvironment()], "callbacks": [ExactResume()] * guarded}
    train("trainer", guarded=guarded, trainer=settings, after=gets_the_requeue_signal, guilty=signalled)


def gets_the_requeue_signal(rank):
    if rank.strikes() and not Path("requeued").exists():
        signal.raise_signal(signal.SIGUSR1)


@pytest.fixture
def scontrol(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    return {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}


def test_a_slurm_requeue_saves_calls_scontrol_and_resumes(scontrol):
    jobs = [run(under_slurm, guarded=each, signalled=[0, 1], env=scontrol) for each in (True, False)]
    for job in jobs:
        assert (job.finished(quiet=True).folder / "requeued").read_text() == "requeue 77\n"
        assert torch.load(job.folder / "hpc_ckpt_1.ckpt")["global_step"] == 4
    weights = jobs[1].result()["weights"]
    assert jobs[0].result()["weights"] == weights
    again = run(under_slurm, guarded=True, signalled=[0, 1], env=scontrol, folder=jobs[0].folder).finished(quiet=True)
    assert "4 batches skipped" in again.output and again.result()["weights"] == weights


@needs_gloo_recorder
def test_a_hang_in_lightnings_signal_handler_blames_no_rank(scontrol):
    incident = run(under_slurm, guarded=True, signalled=[1], env=scontrol).verdict("diverged", [])
    assert "requeue signal" in incident["summary"]


def default_signals(rank):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background


def waits_for_the_signal(rank):
    """Lightning's SIGTERM handler broadcasts, so unguarded it hangs unless all ranks get the signal at one place."""
    if rank.at(3):
        rank.mark(f"ready{rank.rank}")
        until(lambda: Path("sent").exists(), 60)


@pytest.mark.parametrize("launcher", [None, "self"], ids=["external", "lightning"])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.sampled
def test_signals_end_the_job_as_they_do_unguarded(api, signum, launcher):
    """To every rank, as Ctrl-C and ``scancel`` send them."""
    settings = {"after": waits_for_the_signal, "before": default_signals, "launcher": launcher, "steps": 1000}
    jobs = [start(train, api=api, guarded=guarded, pause=0.1, **settings) for guarded in (True, False)]
    for job in jobs:
        job.await_mark("ready0")
        job.await_mark("ready1")
        for process in job.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
        (job.folder / "sent").touch()
    guarded, plain = (job.wait() for job in jobs)
    assert guarded.codes == plain.codes and not guarded.incidents and not guarded.leftovers, guarded.gist
