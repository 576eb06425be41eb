"""Generated jobs, broken and run again: ``python benchmarks/broken_runs.py state|experiments [--jobs 500]``.

Each is compared, value for value, with the same job unbroken and without this package.
"""

import argparse
import collections
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

from _shared import show

from harness import experiments, stateful_jobs

GENERATORS = {"state": stateful_jobs, "experiments": experiments}


def check(generator, seed):
    try:
        differing, struck, resumed = generator.differences(seed)
    except AssertionError as error:
        differing, struck, resumed = ["it did not end"], str(error), ""
    if differing:
        plan = generator.Plan.draw(seed)
        print(f"{plan}\ndiffers in {len(differing)}: {differing[:4]}\n{struck[-2500:]}\n{resumed[-1500:]}", flush=True)
    resumed_from = re.search(r"resuming from (\S*step-\d+-(\w+)\.ckpt)?", resumed)
    return bool(differing), (resumed_from[2] or "ModelCheckpoint's") if resumed_from else "the start"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generator", choices=GENERATORS)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--at-once", type=int, default=3)
    settings = parser.parse_args()
    generator, seeds = GENERATORS[settings.generator], range(settings.first, settings.first + settings.jobs)
    if generator is experiments and find_spec("mlflow"):
        os.environ.update(experiments.MLFLOW_OFFLINE, ZYGOTE_IMPORTS="mlflow.tracking mlflow.store.tracking.file_store")
    with ThreadPoolExecutor(settings.at_once) as pool:
        outcomes = dict(zip(seeds, pool.map(partial(check, generator), seeds), strict=True))
    groups = collections.defaultdict(list)
    for seed, outcome in outcomes.items():
        plan = generator.Plan.draw(seed)
        groups[f"{plan.api}, {plan.kind}" if generator is stateful_jobs else f"{plan.world} ranks"].append(outcome)
    rows = []
    for kind, own in sorted(groups.items()):
        sources = ", ".join(f"{name} {count}" for name, count in collections.Counter(s for _, s in own).most_common())
        rows.append([kind, len(own), sum(differs for differs, _ in own), sources])
    show(["kind", "jobs", "different", "last resumed from"], rows)


if __name__ == "__main__":
    main()
