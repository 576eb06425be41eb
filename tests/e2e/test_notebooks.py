"""The notebooks run in a real kernel, and show what their text says."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from harness.abilities import needs_gloo_timeouts
from harness.jobs import ENV


def execute(name, folder, monkeypatch):
    """The outputs of each code cell."""
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / name, 4)
    with monkeypatch.context() as patch:
        for variable, value in {**ENV, "GLOO_SOCKET_IFNAME": "lo", "IPYTHONDIR": str(folder)}.items():
            patch.setenv(variable, value)
        NotebookClient(notebook, timeout=200, resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def text(outputs):
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in outputs)


@needs_gloo_timeouts
def test_surviving_a_slow_resume(tmp_path, monkeypatch):
    _, unguarded, guarded = map(text, execute("slow_resume.ipynb", tmp_path, monkeypatch))
    assert "Timed out" in unguarded and "trained step" not in unguarded
    assert "trained step 124" in guarded and "ETA" in guarded and "collguard: warning" not in guarded


def test_finding_a_straggler(tmp_path, monkeypatch):
    _, training, named, heatmap = execute("straggler.ipynb", tmp_path, monkeypatch)
    assert "steadily slow in data loading" in text(training) and "(2, 'data')" in text(named)
    assert "image/png" in heatmap[0]["data"]
