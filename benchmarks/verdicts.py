"""Each fault's verdict and the time to it, beside the unguarded job: ``python benchmarks/verdicts.py [--gpu]``.

Guarded jobs keep a timeout of 30 minutes, and faults that cannot be proved get ``stall_timeout=4``. Unguarded jobs
get a timeout of 8 s, so that the benchmark ends.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from _shared import show

from harness import start, train
from harness.gallery import GALLERY

GPU = "--gpu" in sys.argv
ERROR = re.compile(
    r"\[rank(\d+)\]:.*?(Timed out waiting|timeout caused|Watchdog caught|"
    r"Connection (?:closed|reset)|\w+Error: [^[\n]{3,30})"
)


def measure(name):
    fault = GALLERY[name]
    guarded = start(train, gpu=GPU, deadline=60, **fault.job()).wait(may_hang=True)
    unguarded = start(train, gpu=GPU, deadline=25, guarded=False, **fault.job(timeout=8))
    innocent = [rank for rank in range(unguarded.world) if rank not in fault.culprits]
    unguarded.wait(may_hang=True, ranks=innocent if not fault.proved else None)
    errors = dict(ERROR.findall(unguarded.output))
    shows = "; ".join(f"rank {rank}: {error.strip()}" for rank, error in sorted(errors.items())[:2]) or "no error"
    fatal = next((each for each in guarded.incidents if each["fatal"]), None)
    if fatal is None:
        return [name, "none", "", "", shows]
    right = "" if (fatal["kind"], fatal["culprits"]) == (fault.kind, fault.culprits) else " (unexpected)"
    return [name, fatal["kind"] + right, fatal["culprits"], f"{fatal['written'] - guarded.marked():.1f}", shows]


if __name__ == "__main__":
    start(print, world=1).wait()
    with ThreadPoolExecutor(7 if GPU else 2) as pool:
        show(["fault", "verdict", "culprits", "seconds", "unguarded"], pool.map(measure, GALLERY))
