"""Every Python snippet in the README and docs/ runs, on both ranks of a guarded job."""

import re
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.strategies import DDPStrategy

import lightning_collguard
from harness import run, train

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def runs_the_snippets(rank):
    """Each gets the names that its page leaves to the reader."""
    given = {name: getattr(lightning_collguard, name) for name in lightning_collguard.__all__}
    given |= {"L": L, "torch": torch, "time": time, "FSDPStrategy": DDPStrategy}  # FSDP needs a GPU
    given |= {"fabric": rank.fabric, "loader": rank.loader, "batch": None, "decode": id, "evaluate": id}
    given |= {"timedelta": timedelta}
    given |= {"step": 13, "epoch": 1, "batches_done": 3, "prompts": "abc", "saved_rng": torch.get_rng_state()}
    snippets = [found for page in PAGES for found in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    for snippet in snippets:
        exec(snippet.replace("devices=8", "devices=2"), dict(given))
    rank.publish(len(snippets))


def test_the_snippets_run():
    assert run(train, end=runs_the_snippets).finished(quiet=True).result() >= 6


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\(([^):#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
