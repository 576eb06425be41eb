"""Real jobs on real processes, with faults scripted by rank and step. Tests and benchmarks share it."""

from harness.jobs import Job, program, run, start
from harness.training import Rank, train

__all__ = ["Job", "Rank", "program", "run", "start", "train"]
