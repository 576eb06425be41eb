"""Running a script from examples/ on a rank."""

import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
