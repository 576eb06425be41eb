"""What the benchmarks have in common. Importing it puts the tests' harness on the path."""

import statistics
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

sys.path[1:1] = [str(Path(__file__).parents[1] / name) for name in (".", "tests")]


def show(header, rows):
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=200, markup=False, highlight=False).print(table)


def spread(values, form="{:.2f}"):
    """The median, and the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{form.format(middle)} ({form.format(low)} to {form.format(high)})"
