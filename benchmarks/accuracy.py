"""How often the straggler is named, in seeded simulations of 100 steps: ``python benchmarks/accuracy.py``."""

from _shared import show

from harness.timings import simulate
from lightning_collguard.diagnosis.stragglers import CAUSES, score

TRIALS = 500


def share(ranks, expected, **fault):
    named = (score(simulate(seed, ranks, **fault)).stragglers for seed in range(1000, 1000 + TRIALS))
    return f"{sum([(each.rank, each.cause) for each in found] == expected for found in named) / TRIALS:.1%}"


if __name__ == "__main__":
    rows = [
        [
            ranks,
            *(share(ranks, [(1, cause)], slow=(1, cause)) for cause in CAUSES),
            share(ranks, []),
            share(ranks, [], moving="compute"),
            share(ranks, [], moving="gc"),
        ]
        for ranks in (2, 4, 8, 64, 512)
    ]
    show(["ranks", *CAUSES, "healthy: nobody", "uneven lengths: nobody", "unaligned gc: nobody"], rows)
