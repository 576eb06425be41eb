"""Running a script from examples/ on a rank."""

import os
import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, changes=None):
    """``changes``: text to replace in a copy of the script, which then runs in its place."""
    path = EXAMPLES / name
    if changes:
        text = path.read_text()
        for old, new in changes.items():
            assert old in text, old
            text = text.replace(old, new)
        (path := Path(f"{os.getpid()}-{name}").absolute()).write_text(text)
    runpy.run_path(str(path), run_name="__main__")
