"""How often the straggler is named, in seeded simulations of 96 steps: ``python benchmarks/accuracy.py``."""

from _shared import show

from harness.timings import simulate
from lightning_collguard.stragglers.scoring import CAUSES, score

TRIALS = 500
FIRST_SEED = 1000  # the tests use lower ones


def share(ranks, expected, **fault):
    """Return the share of trials in which exactly the ``expected`` ranks and causes are named."""
    correct = 0
    for seed in range(FIRST_SEED, FIRST_SEED + TRIALS):
        stragglers = score(simulate(seed, ranks, **fault)).stragglers
        correct += [(each.rank, each.cause) for each in stragglers] == expected
    return f"{correct / TRIALS:.1%}"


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
