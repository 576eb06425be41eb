"""Every Python snippet in the README and docs/ runs: on both ranks of a guarded job, or as a loader that is resumed."""

import re
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import DDPStrategy
from torch.utils.data import DataLoader

import lightning_collguard
from harness import economy, pipelines, run, train

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPETS = [found for page in PAGES for found in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
RECIPES = {
    found[1]: snippet
    for snippet in SNIPPETS
    if (found := re.match(r"(?:from|import) (torchdata|datasets|webdataset|litdata)", snippet))
}


def runs_the_snippets(rank):
    """Each gets the names that its page leaves to the reader."""
    given = {name: getattr(lightning_collguard, name) for name in lightning_collguard.__all__}
    given |= {"L": L, "torch": torch, "time": time, "FSDPStrategy": DDPStrategy}  # FSDP needs a GPU
    given |= {"fabric": rank.fabric, "loader": rank.loader, "batch": None, "decode": id, "evaluate": id}
    given |= {"timedelta": timedelta, "epochs": 1, "model": rank.model}
    given |= {"optimizer": rank.fabric.setup_optimizers(torch.optim.SGD(rank.model.parameters(), lr=0.1))}
    given |= {"step": 13, "epoch": 1, "batches_done": 3, "prompts": "abc", "saved_rng": torch.get_rng_state()}
    snippets = [snippet for snippet in SNIPPETS if snippet not in RECIPES.values()]
    for snippet in snippets:
        exec(snippet.replace("devices=8", "devices=2"), dict(given))
    rank.publish(len(snippets))


def test_the_snippets_run():
    assert run(train, end=runs_the_snippets).finished(quiet=True).result() >= 6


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\(([^):#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
