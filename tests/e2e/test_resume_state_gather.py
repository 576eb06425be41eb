"""Each save gets the state that every rank had in that save, whatever was saved before it."""

import os
import time

import torch
from lightning.pytorch.callbacks import LambdaCallback

from harness import run
from harness.resuming import Run
from harness.training import hardware, line_up, make_strategy
from lightning_collguard.resume import serialization


def saves_three_times_at_one_step():
    os.environ["TORCHELASTIC_RESTART_COUNT"] = os.environ["RANK"]  # torchrun's differs between hosts

    def save(trainer, *_):
        if trainer.global_step != 2:
            return
        if trainer.global_rank == 0:
            torch.save(trainer._checkpoint_connector.dump_checkpoint(), "alone.ckpt")
        for seed in (1, 2):
            time.sleep(0.2 * trainer.global_rank)  # rank 0 looks in the store first
            torch.manual_seed(seed)
            trainer.save_checkpoint(f"{seed}.ckpt")

    line_up()
    strategy = make_strategy("trainer", timeout=8)
    Run(
        "sequential", callbacks=[LambdaCallback(on_train_batch_end=save)], strategy=strategy, max_epochs=1, **hardware()
    )


def test_saves_at_one_step_after_a_restart():
    job = run(saves_three_times_at_one_step).finished()
    assert torch.load(job.folder / "alone.ckpt")["collguard_resume"]["exact"] is False
    for seed in (1, 2):
        entry = torch.load(job.folder / f"{seed}.ckpt")["collguard_resume"]
        assert entry["exact"] is True
        stored = serialization.unpack(entry["ranks"][1].numpy().tobytes())["draws"]["torch"]
        assert stored == torch.Generator().manual_seed(seed).get_state().numpy().tobytes()
