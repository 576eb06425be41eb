"""Build the parts of ``stragglers.json``: who is slow, why, and where the time went."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from lightning_collguard._internals.protocol.messages import TRAINING, RankTimings, StepTimes, Timing
from lightning_collguard.report.files import Json
from lightning_collguard.stragglers.scoring import SECTIONS, Score, Straggler

_MAX_RANK_ROWS = 1024
MAX_RANKS_PER_PHASE = 16
_STEADY_ADVICE = {
    "data": "Check its storage and CPU, and whether its samples take longer to load. More loader workers may hide it.",
    "compute": "Check its GPU's clocks, temperature and other users (nvidia-smi), and whether its batches are larger.",
    "gc": "It holds more Python objects than the others. Call gc.freeze() after set-up, or find what accumulates.",
    "host": "Look at the hooks and logging that only it runs, and at what else uses its CPU.",
}
_RANK_0_ADVICE = "Rank 0 prints and logs for the job. Log less often, and look at the other hooks that only it runs."
_MOVING_ADVICE = {
    "data": "Add loader workers or raise prefetch_factor, so that a slow batch is ready in time.",
    "compute": (
        "Batches differ in cost. Pack sequences, or bucket them by length, so that each step's ranks get equal work."
    ),
    "gc": "Ranks collect at different steps. Call gc.disable(), and gc.collect() on all ranks at the same steps.",
    "host": "Run periodic hooks and logging at the same steps on all ranks, and give each rank its own CPU cores.",
}


def phases(timings_by_rank: Mapping[int, RankTimings]) -> Json:
    """Summarise each phase: how often it ran, the median rank's total, and the slowest ranks."""
    summaries = {}
    for name, by_rank in _by_phase(timings_by_rank).items():
        slowest = sorted(by_rank.items(), key=lambda item: -item[1].total)[:MAX_RANKS_PER_PHASE]
        summaries[name] = {
            "count": max(timing.count for timing in by_rank.values()),
            "median": round(statistics.median_low(timing.total for timing in by_rank.values()), 3),
            "slowest": [
                {
                    "rank": rank,
                    "total": round(timing.total, 3),
                    "last": round(timing.last, 3),
                    "longest": round(timing.longest, 3),
                }
                for rank, timing in slowest
            ],
        }
    return summaries


def window_fields(score: Score, hosts: Sequence[str]) -> Json:
    """Return the fields that describe the latest window. ``hosts`` has each rank's."""
    causes = {straggler.rank: straggler.cause for straggler in score.stragglers}
    worst_first = sorted(range(len(hosts)), key=lambda rank: (rank not in causes, -score.ratios[rank]))
    median = worst_first[len(hosts) // 2]
    fields: Json = {
        "step_time": round(score.step_time, 6),
        "stragglers_cost": round(score.lost, 4),
        "stragglers": [
            {
                "rank": straggler.rank,
                "cause": straggler.cause,
                "host": hosts[straggler.rank],
                "excess": round(straggler.excess, 6),
                "ratio": round(float(score.ratios[straggler.rank]), 3),
                "advice": _advice_for(straggler, len(score.stragglers)),
            }
            for straggler in score.stragglers
        ],
        "slow_hosts": _slow_hosts(list(causes), hosts),
        "ranks": [_row(rank, hosts[rank], score, causes.get(rank)) for rank in worst_first[:_MAX_RANK_ROWS]],
        "median": _row(median, hosts[median], score, None),
    }
    if cause := score.moving_cause:
        fields["moving"] = {"cause": cause, "cost": round(score.moving_lost, 4), "advice": _MOVING_ADVICE[cause]}
    return fields


def _advice_for(straggler: Straggler, count: int) -> str:
    """Return the advice for one of ``count`` stragglers."""
    if (straggler.rank, straggler.cause, count) == (0, "host", 1):
        return _RANK_0_ADVICE
    return _STEADY_ADVICE[straggler.cause]


def _slow_hosts(stragglers: Sequence[int], hosts: Sequence[str]) -> list[str]:
    """Return the hosts that have several ranks, all of them stragglers."""
    ranks_on = Counter(hosts)
    stragglers_on = Counter(hosts[rank] for rank in stragglers)
    return [host for host, count in stragglers_on.items() if count > 1 and count == ranks_on[host]]


def _row(rank: int, host: str, score: Score, cause: str | None) -> Json:
    times = {name: round(float(seconds), 6) for name, seconds in zip(SECTIONS, score.means[rank], strict=True)}
    return {"rank": rank, "hostname": host, "ratio": round(float(score.ratios[rank]), 3), "cause": cause, **times}


def _by_phase(timings_by_rank: Mapping[int, RankTimings]) -> dict[str, dict[int, Timing]]:
    """Regroup the timings by phase and then rank, without the training steps."""
    timings: dict[str, dict[int, Timing]] = {}
    for rank, rank_timings in timings_by_rank.items():
        for name, timing in rank_timings.phases.items():
            if name != TRAINING:
                timings.setdefault(name, {})[rank] = timing
    return timings


def wall_clock(all_step_times: Sequence[StepTimes], timings_by_rank: Mapping[int, RankTimings]) -> dict[str, float]:
    """Split the run's seconds, averaged over the ranks, into the steps' sections, the phases, and the rest."""
    if not all_step_times:
        return {}
    in_steps = statistics.fmean(step_times.stepping for step_times in all_step_times)
    wall = statistics.fmean(step_times.wall for step_times in all_step_times)
    outside_steps = max(wall - in_steps, 0.0)

    # The sampled steps give the proportions for all steps.
    weights = [sum(section) for section in zip(*(step_times.means for step_times in all_step_times), strict=False)]
    if total_weight := sum(weights):
        parts = {name: in_steps * weight / total_weight for name, weight in zip(SECTIONS, weights, strict=False)}
    else:
        parts = {"steps": in_steps}

    by_phase = {
        name: sum(timing.total for timing in by_rank.values()) / len(all_step_times)
        for name, by_rank in _by_phase(timings_by_rank).items()
    }
    in_phases = sum(by_phase.values())
    # Phases may lie inside each other, so their sum can exceed the time that there was for them.
    scale = min(1.0, outside_steps / in_phases) if in_phases else 1.0
    parts |= {f"{name} (phase)" if name in parts else name: scale * seconds for name, seconds in by_phase.items()}
    parts["outside steps"] = outside_steps - scale * in_phases
    return {name: round(seconds, 3) for name, seconds in parts.items()}
