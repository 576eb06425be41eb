"""Run generated programs under the guard: legal ones must finish, and faulty ones must end in time.

``python benchmarks/do_no_harm.py [N] [--seeds A:B] [--only legal|faulty] [--jobs J] [--gpu] [--unguarded]``

A legal program that fails is run again with no guard, which tells harm from a fault of the generator. Its replicas stay
equal, so a ``drifted`` verdict is a failure too. A faulty one must be gone, with every process, within its unguarded
timeout plus 15 s of the fault. Exits with 1 if any falls short.
"""

import argparse
import itertools
import os
import shutil
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass

from _shared import show

from harness import programs, run

FINISHED, HARMED, ILLEGAL = "finished with no fatal verdict", "failed, but finish unguarded", "fail unguarded"
FALSE_DRIFT = "finished, with a false drifted verdict"
IN_TIME, LATE, EARLY = "ended in time, no process left", "ended late or never", "ended before the fault"

# The harness has 100 ports a process, and each stays taken for a minute after its job.
_ports = itertools.count(os.getpid() * 101)


@dataclass(frozen=True)
class Outcome:
    """How one program ended."""

    program: programs.Program
    result: str
    seconds: float
    overrun: float | None = None
    wrong_culprits: bool = False
    evidence: str = ""
    """The exit codes, verdicts and last output, where something went wrong."""


def free_port():
    """Return a port between the harness's range and the kernel's."""
    while True:
        port = 30000 + next(_ports) % 2700
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port


def execute(program, *, guarded):
    """Run ``program`` to its end or its deadline. Return its job, and the seconds that it took."""
    started = time.time()
    job = programs.launch(program, guarded=guarded, env={"MASTER_PORT": str(free_port())}).wait(may_hang=True)
    return job, job.ended - started


def describe(job):
    """Return a job's exit codes, its verdicts and the end of its output."""
    verdicts = [(each["kind"], each["culprits"]) for each in job.incidents if each["fatal"]]
    tail = "".join(f"\n    | {line[:200]}" for line in job.gist.splitlines()[-20:])
    return f"exit codes {job.codes}, {len(job.leftovers)} processes left, fatal verdicts {verdicts}{tail}"


def discard(job):
    if not os.environ.get("KEEP_JOBS"):
        shutil.rmtree(job.folder, ignore_errors=True)


def check_legal(program, guarded):
    job, seconds = execute(program, guarded=guarded)
    if programs.finished_cleanly(job):
        if summaries := programs.drift_verdicts(job):
            return Outcome(program, FALSE_DRIFT, seconds, evidence=summaries[0])
        discard(job)
        return Outcome(program, FINISHED, seconds)
    harmed = guarded and programs.finished_cleanly(execute(program, guarded=False)[0])
    return Outcome(program, HARMED if harmed else ILLEGAL, seconds, evidence=describe(job))


def check_faulty(program):
    job, seconds = execute(program, guarded=True)
    if job.marked() is None:
        return Outcome(program, EARLY, seconds, evidence=describe(job))
    overrun = programs.overrun(program, job)
    in_time = overrun <= programs.ALLOWED_OVERRUN and not job.timed_out and not job.leftovers
    wrong = bool(programs.wrong_culprits(program, job))
    evidence = describe(job) if wrong or not in_time else ""
    discard(job)
    return Outcome(program, IN_TIME if in_time else LATE, seconds, overrun, wrong, evidence)


def summarise(outcomes):
    """Print a table of the outcomes."""
    rows = []
    for name, results in (("legal", (FINISHED, FALSE_DRIFT, HARMED, ILLEGAL)), ("faulty", (IN_TIME, LATE, EARLY))):
        if own := [each for each in outcomes if each.result in results]:
            counts = Counter(each.result for each in own)
            rows += [[name, result, f"{counts[result]} of {len(own)}"] for result in results]
            rows.append([name, "mean duration", f"{sum(each.seconds for each in own) / len(own):.1f} s"])
    if struck := [each for each in outcomes if each.overrun is not None]:
        worst = max(struck, key=lambda each: each.overrun)
        rows.append(["faulty", "worst overrun of the timeout", f"{worst.overrun:.1f} s (seed {worst.program.seed})"])
        rows.append(["faulty", "wrong culprits", f"{sum(each.wrong_culprits for each in struck)} of {len(struck)}"])
    show(["programs", "outcome", "measured"], rows)


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("count", nargs="?", type=int, default=1000, help="how many seeds, from 0")
    parser.add_argument("--seeds", type=seed_range, metavar="A:B", help="seeds from A up to but not including B")
    parser.add_argument("--only", choices=["legal", "faulty"])
    parser.add_argument("--jobs", type=int, default=10, help="how many programs run at a time")
    parser.add_argument("--gpu", action="store_true", help="use NCCL")
    parser.add_argument("--unguarded", action="store_true", help="check the generator: legal programs, no guard")
    arguments = parser.parse_args()
    seeds = range(arguments.count) if arguments.seeds is None else arguments.seeds
    legal = [programs.generate(seed, gpu=arguments.gpu) for seed in seeds]

    run(print, world=1)  # starts the process that ranks are forked from, before threads race to
    started, outcomes = time.monotonic(), []
    pool = ThreadPoolExecutor(arguments.jobs)
    try:
        futures = []
        for program in legal:
            if arguments.only != "faulty":
                futures.append(pool.submit(check_legal, program, not arguments.unguarded))
            if arguments.only != "legal" and not arguments.unguarded:
                futures.append(pool.submit(check_faulty, programs.inject_fault(program)))
        for future in as_completed(futures):
            outcomes.append(outcome := future.result())
            if outcome.evidence:
                title = "wrong culprits" if outcome.result == IN_TIME else outcome.result
                print(f"\n{title}: {outcome.program}\n  {outcome.evidence}", flush=True)
            if len(outcomes) % 100 == 0:
                print(f"{len(outcomes)} of {len(futures)} programs run", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    summarise(outcomes)
    print(f"{len(outcomes)} programs in {time.monotonic() - started:.0f} s, {arguments.jobs} at a time")
    return any(outcome.evidence for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
