"""Generated jobs, each broken once and run again: ``python benchmarks/broken_runs.py [--jobs 500] [--first 0]``.

Each is compared, value for value, with the same job unbroken and without this package.
"""

import argparse
import collections
import re
from concurrent.futures import ThreadPoolExecutor

from _shared import show

from harness.stateful_jobs import Plan, differences


def check(seed):
    try:
        differing, struck, resumed = differences(seed)
    except AssertionError as error:
        differing, struck, resumed = ["it did not end"], str(error), ""
    if differing:
        print(f"{Plan.draw(seed)}\ndiffers in {differing[:6]}\n{struck[-3000:]}\n{resumed[-2000:]}", flush=True)
    resumed_from = re.search(r"resuming from \S*step-\d+-(\w+)", resumed.rpartition("guarding")[2])
    return bool(differing), resumed_from[1] if resumed_from else "the start"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--at-once", type=int, default=3)
    settings = parser.parse_args()
    seeds = range(settings.first, settings.first + settings.jobs)
    with ThreadPoolExecutor(settings.at_once) as pool:
        outcomes = dict(zip(seeds, pool.map(check, seeds), strict=True))
    groups = collections.defaultdict(list)
    for seed, outcome in outcomes.items():
        groups[Plan.draw(seed).api, Plan.draw(seed).kind].append(outcome)
    rows = []
    for (api, kind), own in sorted(groups.items()):
        sources = ", ".join(f"{name} {count}" for name, count in collections.Counter(s for _, s in own).most_common())
        rows.append([api, kind, len(own), sum(differs for differs, _ in own), sources])
    show(["api", "strategy", "jobs", "different", "resumed from"], rows)


if __name__ == "__main__":
    main()
