"""litgpt's pretraining loop, through its example: save, kill, resume."""

import os
import re
import runpy
import signal

import pytest
import torch

from harness import run, start
from harness.examples import EXAMPLES, example
from harness.jobs import until

pytestmark = pytest.mark.timeout(900)


def losses(job):
    return dict(re.findall(r"iter (\d+) step \d+ \| loss train: ([\d.]+)", job.output))


def weights(job, gpu):
    """The keys' bias has a gradient of zero, so Adam moves it by the rounding errors of a GPU's compiled kernels."""
    found = torch.load(job.folder / "out/final/lit_model.pth", "cpu", weights_only=False)["model"]
    return {name: value for name, value in found.items() if not (gpu and name.endswith("qkv.bias"))}


def write_tokens():
    del os.environ["WORLD_SIZE"]
    runpy.run_path(str(EXAMPLES / "litgpt_pretrain.py"))["write_tokens"]("tokens")


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["ddp", "fsdp"])
def test_a_killed_rank_is_named_and_the_resume_ends_where_a_whole_run_does(gpu, tmp_path):
    settings = {"name": "litgpt_pretrain.py", "gpu": gpu, "deadline": 400}
    settings["env"] = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    for folder in ("whole", "killed"):
        run(write_tokens, world=1, folder=tmp_path / folder).finished()
    whole = start(example, folder=tmp_path / "whole", **settings)
    killed = start(example, folder=tmp_path / "killed", **settings)
    until(lambda: "iter 46 " in killed.output or "Traceback" in killed.output, 400)
    os.kill(killed.pid(1), signal.SIGKILL)
    killed.wait().verdict("dead", [1])
    for path in killed.folder.glob("**/incident-*"):
        path.unlink()
    resumed = run(example, folder=killed.folder, **settings).finished()
    whole.wait().finished()  # compiling may take long enough for a warning of a standstill
    assert "collguard: warning" not in whole.output + resumed.output
    assert "Resuming training from" in resumed.output and losses(resumed).items() < losses(whole).items()
    assert len(losses(resumed)) >= 20
    torch.testing.assert_close(weights(resumed, gpu), weights(whole, gpu), rtol=0, atol=1e-4 if gpu else 0)
    assert whole.report("stragglers.json")["steps_scored"] >= 24 and "lightning_collguard/" not in whole.output
