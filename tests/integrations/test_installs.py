"""A wheel and a git URL each give a ``collguard demo`` that runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def wheel(folder):
    tracked = subprocess.check_output(
        ["git", "ls-files", "lightning_collguard", "pyproject.toml", "README.md", "LICENSE"], cwd=ROOT
    )
    for name in tracked.decode().splitlines():
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, folder / "source"], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(source, tmp_path):
    """The new environment borrows this one's dependencies, to spare a download of torch, but not its ``.pth`` files."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(command, *arguments):
        line = [tmp_path / "venv/bin" / command, *arguments]
        return subprocess.check_output(line, cwd=tmp_path, env=environment, text=True, stderr=subprocess.STDOUT)

    call("pip", "install", "--no-deps", source(tmp_path))
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_paths()["purelib"])
    assert str(packages) in call("python", "-c", "import lightning_collguard as c; print(c.__file__)")
    assert (packages / "lightning_collguard/py.typed").exists()
    assert "in upload_metrics" in call("collguard", "demo")
