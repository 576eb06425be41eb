"""``pytorch_lightning``, ``lightning_fabric`` and LightningCLI.

The order of imports matters, so each test gets a new interpreter.
"""

from pathlib import Path

import yaml
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from harness import program
from lightning_collguard import CollGuard, Recovery

EXAMPLES = Path(__file__).parents[2] / "examples"


STANDALONE_TRAINER = """
import sys
import lightning_collguard
import pytorch_lightning as pl
import torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        assert "lightning" not in sys.modules
        with open(f"seen-{self.global_rank}", "a") as file:
            print(int(batch), file=file)
        if self.global_step == 5 and self.global_rank == 1:
            raise ValueError("bad batch")
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)

for steps, path in ((3, None), (9, "saved/last.ckpt")):
    saver = pl.callbacks.ModelCheckpoint("saved", every_n_train_steps=3, save_last=True)
    settings = {"max_steps": steps, "callbacks": [lightning_collguard.ExactResume(), saver]}
    trainer = pl.Trainer(accelerator="cpu", strategy="collguard_ddp_fork", devices=2, **settings)
    loader = torch.utils.data.DataLoader(torch.arange(40.0).view(-1, 1))
    trainer.fit(Model(), loader, ckpt_path=path)
"""


STANDALONE_FABRIC = """
import sys, time
import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy
from lightning_collguard import fast_forward, guard

def train(fabric):
    model = torch.nn.Linear(1, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.001))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.arange(40.0).view(-1, 1)))
    for batch in fast_forward(loader, 15):
        assert batch >= 30 and "lightning" not in sys.modules
        if batch == 35:
            time.sleep(1000)
        fabric.backward(model(batch).sum())
        optimizer.step()

Fabric(accelerator="cpu", devices=2, strategy=guard(DDPStrategy(start_method="fork"), stall_timeout=4)).launch(train)
"""


BOTH = """
from lightning_collguard import CollGuard, ExactResume
callbacks = [CollGuard(), ExactResume()]
import lightning as L
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel

class Greeter(pl.Callback):
    def on_fit_start(self, *_): ...

assert type("Mine", (CollGuard, Greeter), {}).on_fit_start is Greeter.on_fit_start
assert all(isinstance(each, base) for each in callbacks for base in (L.Callback, pl.Callback))
pl.Trainer(accelerator="cpu", strategy="ddp_fork", devices=2, max_steps=2, callbacks=callbacks).fit(BoringModel())
"""


def script(folder, source):
    (folder / "train.py").write_text(source)
    return program("train.py", folder=folder).wait()


def test_pytorch_lightning_resumes_exactly_and_gets_verdicts(tmp_path):
    job = script(tmp_path, STANDALONE_TRAINER)
    job.verdict("raised", [1], "bad batch")
    seen = (tmp_path / "seen-1").read_text().split()
    assert len(set(seen)) == len(seen) == 6 and "collguard: warning" not in job.output


def test_lightning_fabric_skips_and_gets_verdicts(tmp_path):
    job = script(tmp_path, STANDALONE_FABRIC)
    job.verdict("stalled", [1], "time.sleep(1000)")
    assert "collguard: warning" not in job.output


def test_callbacks_fit_a_trainer_that_is_imported_after_them(tmp_path):
    assert "guarding 2 ranks" in script(tmp_path, BOTH).finished(quiet=True).output


def test_the_cli_example_is_guarded_and_its_saved_config_loads_again(monkeypatch):
    arguments = ["fit", "--config", EXAMPLES / "cli.yaml", "--trainer.strategy=collguard_ddp_fork"]
    job = program(EXAMPLES / "cli.py", *arguments).wait().finished(quiet=True)
    assert "guarding 2 ranks" in job.output
    (path,) = job.folder.rglob("config.yaml")
    config = yaml.safe_load(path.read_text())
    monkeypatch.setattr("sys.argv", ["cli.py"])
    monkeypatch.chdir(job.folder)
    cli = LightningCLI(BoringModel, args={"trainer": config["trainer"]}, run=False, seed_everything_default=False)
    first, second = cli.trainer.callbacks[:2]
    assert type(first) is CollGuard and type(second) is Recovery
    assert (first._options.warn_after, first._options.stall_timeout) == (60, "auto")
