"""Every Python snippet in the README and docs/ runs, and does what its page says. So does the tutorial."""

import os
import re
import shlex
import shutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, TensorDataset

import lightning_collguard
from harness import economy, pipelines, run, train
from harness.abilities import FSDP2_ON_CPU, needs_gloo_timeouts
from harness.training import make_model, make_strategy
from lightning_collguard import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


def blocks(language, *pages):
    texts = [(ROOT / page).read_text() for page in pages]
    return [block for text in texts for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


TUTORIAL = blocks("python", "docs/tutorial.md")
FABRIC_GUIDE = blocks("python", "docs/guides/fabric.md")
SWEEP, ROLLBACK = blocks("python", "docs/guides/sweeps.md", "docs/guides/rollback.md")
OTHERS = [each for each in blocks("python", *PAGES) if each not in (*TUTORIAL, *FABRIC_GUIDE, SWEEP, ROLLBACK)]
RECIPES = {
    found[1]: snippet
    for snippet in OTHERS
    if (found := re.match(r"(?:from|import) (torchdata|datasets|webdataset|litdata)", snippet))
}
TRAINERS = [snippet for snippet in OTHERS if "trainer.fit(" in snippet]
FABRICS = [snippet for snippet in OTHERS if "fabric.launch(" in snippet]
FRAGMENTS = [snippet for snippet in OTHERS if snippet not in (*RECIPES.values(), *TRAINERS, *FABRICS)]


class Model(L.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.steps_taken = make_model(), []

    def training_step(self, batch, index):
        self.steps_taken.append(self.global_step)
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.rate)


def execute(snippet, **own):
    """Run a snippet with the names that its page leaves to the reader, and return its variables."""
    names = {name: getattr(lightning_collguard, name) for name in lightning_collguard.__all__}
    names |= {"L": L, "torch": torch, "time": time, "timedelta": timedelta, "Model": Model, "model": Model()}
    names |= {"epochs": 1, "loader": DataLoader(TensorDataset(torch.ones(8, 8), torch.ones(8, 1)), 2), **own}
    exec(snippet.replace("devices=8", "devices=2").replace("L.Trainer(s", "L.Trainer(max_epochs=1, s"), names)
    return names


def runs_the_fragments(rank):
    given = {"fabric": rank.fabric, "loader": rank.loader, "model": rank.model, "decode": id, "evaluate": id}
    given |= {"optimizer": rank.fabric.setup_optimizers(torch.optim.SGD(rank.model.parameters(), lr=0.1))}
    given |= {"batch": None, "step": 13, "epoch": 1, "prompts": "abc", "saved_rng": torch.get_rng_state()}
    for snippet in FRAGMENTS:
        execute(snippet, **given)
    rank.publish(len(FRAGMENTS))


def test_the_fragments_run_in_a_guarded_job():
    assert run(train, end=runs_the_fragments).finished(quiet=True).result() >= 6


def fits_the_trainers():
    for index, snippet in enumerate(TRAINERS):
        names = execute(snippet.replace('"checkpoints"', f'"checkpoints-{index}"'))
        assert names["model"].steps_taken == [0, 1], snippet


def test_each_trainer_is_fitted_on_two_ranks():
    assert TRAINERS[0] in blocks("python", "README.md")
    job = run(fits_the_trainers, env=ON_CPU).finished(quiet=True)
    assert (job.folder / "checkpoints-0/step-00000002-final.ckpt").exists()


def runs_fabrics(snippets, epochs=1):
    # Lightning's FSDPStrategy needs a GPU. FSDP2 shards the model on a CPU too.
    kind = "fsdp2" if FSDP2_ON_CPU else "ddp"
    L.fabric.strategies.FSDPStrategy = lambda state_dict_type: make_strategy("fabric", kind)
    for snippet in snippets:
        execute(snippet, model=make_model(), epochs=epochs)


def test_the_readmes_fabric_is_guarded():
    assert "guarding 2 ranks" in run(runs_fabrics, snippets=FABRICS, env=ON_CPU).finished(quiet=True).output


def test_the_fabric_guide_trains_exports_and_rolls_back(tmp_path):
    script = "".join(FABRIC_GUIDE).replace('"checkpoints")', '"checkpoints", every=3, snapshot_every=1)')
    settings = {"snippets": [script], "epochs": 2, "env": ON_CPU, "folder": tmp_path}
    run(runs_fabrics, **settings).finished(quiet=True)
    weights = torch.load((tmp_path / "weights.pt").rename(tmp_path / "first.pt"))
    shutil.move(tmp_path / "checkpoints/step-00000004-final.ckpt", tmp_path / "unwanted")
    output = run(runs_fabrics, **settings).finished().output
    assert "resuming from checkpoints/step-00000003-periodic.ckpt" in output
    assert (tmp_path / re.findall(r"reports (?:are )?in (\S+)", output)[-1] / "status.json").exists()
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), weights, rtol=0, atol=0)


def sweeps_and_rolls_back():
    assert execute(SWEEP)["trainer"].lightning_module.steps_taken == [0, 1, 2, 3]
    assert execute(SWEEP)["trainer"].ckpt_path.endswith("rate-0.01/step-00000004-final.ckpt")
    shutil.rmtree("checkpoints")
    assert execute(re.sub(r", ckpt_path=.*\)", ")", ROLLBACK))["model"].steps_taken == [*range(12)]
    assert execute(ROLLBACK)["model"].steps_taken == [8, 9, 10, 11]
    assert execute(ROLLBACK)["model"].steps_taken == []


def test_a_sweep_resumes_and_a_rollback_happens_once():
    job = run(sweeps_and_rolls_back, world=1, env=ON_CPU).finished()
    assert job.output.count("rolling back to") == 1 and list(job.folder.glob("checkpoints/set-aside-*"))


def follows_the_tutorial(flag="", batches=30, killed_at=None):
    """The job is shorter and quicker than on the page, and rank 1 kills itself."""
    script, line = TUTORIAL
    script = script.replace("callbacks = []\n", line).replace("4800", str(16 * batches))
    script = script.replace("time.sleep(0.1)", "pause(self)")

    def pause(module):
        if (module.global_rank, module.global_step) == (1, killed_at):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.argv = ["train.py", flag]
    Path(own := f"train-{os.getpid()}").write_text(script)
    os.replace(own, "train.py")
    exec(compile(script, os.path.abspath("train.py"), "exec"), {"pause": pause, "__name__": "__main__"})


def assert_shown(job, *lines):
    """The tutorial shows each of these, and the job has printed it."""
    for line in lines:
        assert line in "".join(blocks("console", "docs/tutorial.md")) and line in job.output, job.gist


@needs_gloo_timeouts
def test_the_tutorials_killed_job_ends_with_the_same_weights():
    killed = run(follows_the_tutorial, batches=60, killed_at=10)
    killed.verdict("dead", [1])
    assert_shown(killed, "holds no checkpoint; starting from the beginning", "Run the same command to resume.")
    resumed = run(follows_the_tutorial, batches=60, folder=killed.folder)
    assert_shown(resumed, "collguard: resuming from checkpoints/", "skipped by index")
    slow = run(follows_the_tutorial, batches=60, flag="--slow").finished()
    assert_shown(slow, "is steadily slow in data loading")
    (first,), (second,) = (re.findall(r"sum of the weights: \S+", job.output) for job in (resumed, slow))
    assert first == second


@needs_gloo_timeouts
def test_the_tutorials_bug_gets_the_verdict_that_is_shown():
    job = run(follows_the_tutorial, flag="--bug")
    job.verdict("diverged", [0])
    assert_shown(
        job,
        "collguard: ranks diverged at step 20; ending the job",
        "Only rank 0 called trainer.save_checkpoint() at train.py:33 in training_step, which waits for every rank.",
        "Fix: Call it on all ranks; Lightning writes the file from rank 0 by itself.",
    )


def test_the_commands_and_their_flags_exist(capsys):
    shell = "".join(blocks("(?:bash|console)", *PAGES)).replace("\\\n", "")
    commands = re.findall(r"^(?:\$ |exec |srun )?collguard (\w+)(.*)", shell, re.MULTILINE)
    assert len(commands) >= 10
    for command, rest in commands:
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, "--help"])
        usage = capsys.readouterr().out
        own = re.split(r"python|torchrun|srun", rest)[0]
        assert all(word in usage for word in shlex.split(own, comments=True) if word.startswith("--")), rest


def test_the_yaml_parses_and_hydras_target_takes_its_arguments():
    (arguments,) = [each["recovery"] for each in map(yaml.safe_load, blocks("yaml", *PAGES)) if "recovery" in each]
    getattr(lightning_collguard, arguments.pop("_target_").removeprefix("lightning_collguard."))(**arguments)


def test_the_api_page_has_every_public_name():
    names = re.findall(r"^::: lightning_collguard\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(names) == lightning_collguard.__all__


@pytest.mark.parametrize("library", ["torchdata", "datasets", "webdataset", "litdata"])
@pytest.mark.filterwarnings("ignore")
def test_a_recipes_loader_resumes_exactly(library, capfd):
    pipelines.Pipeline(library).require()
    given = {"DataLoader": DataLoader, "dataset": range(22), "rank": 0, "world_size": 1}
    inputs = {
        "datasets": pipelines.parquet_files,
        "webdataset": pipelines.tar_files,
        "litdata": pipelines.litdata_folder,
    }
    if library in inputs:
        given[inputs[library].__name__] = inputs[library]()

    def make():
        names = dict(given)
        exec(RECIPES[library], names)
        return lightning_collguard.ResumableLoader(names["loader"])

    first, second = make(), make()
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    rest, resumed = list(map(repr, batches)), list(map(repr, second))
    economy.stop_workers([first.loader, second.loader])
    assert rest and resumed == rest and "warning" not in capfd.readouterr().err


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\(([^):#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
