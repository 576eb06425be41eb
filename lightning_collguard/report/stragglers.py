"""``stragglers.json``: who is slow, why, and where the time went."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_collguard.diagnosis.stragglers import SECTIONS, Score
from lightning_collguard.protocol.messages import TRAINING, RankTimings, RankView, StepTimes, Timing
from lightning_collguard.report.files import FORMAT

_MOST_STORED = 1024
_STEADY = {
    "data": "Check its storage and CPU, and whether its shard of the data is dearer; more loader workers may hide it.",
    "compute": "Check its GPU's clocks, temperature and other users (nvidia-smi), and whether its batches are larger.",
    "gc": "It holds more Python objects than the others. Call gc.freeze() after set-up, or find what accumulates.",
    "host": "Look at the hooks and logging that only it runs, and at what else uses its CPU.",
}
_MOVING = {
    "data": "Add loader workers or raise prefetch_factor, so that a slow batch is ready in time.",
    "compute": (
        "Batches differ in cost. Pack sequences, or bucket them by length, so that each step's ranks get equal work."
    ),
    "gc": "Ranks collect at different steps. Call gc.disable(), and gc.collect() on all ranks at the same steps.",
    "host": "Run periodic hooks and logging at the same steps on all ranks, and give each rank its own CPU cores.",
}


def build(
    job: Sequence[RankView],
    timings_by_rank: Mapping[int, RankTimings],
    all_step_times: Sequence[StepTimes],
    score: Score | None,
    named: Mapping[tuple[int, str], int],
    windows: int,
    lost: float,
) -> dict[str, Any]:
    """``named``: in how many of the ``windows`` each rank and cause was. ``lost``: seconds, over the run."""
    hosts, wall = [view.heartbeat.host for view in job], all_step_times[0].wall if all_step_times else 0.0
    content: dict[str, Any] = {
        "format": FORMAT,
        "updated": time.time(),
        "world_size": len(job),
        "step": max(view.heartbeat.step for view in job),
        "steps_scored": score.steps if score else 0,
        "stragglers": [],
        "slow_hosts": [],
        "moving": None,
        "ranks": [],
        "phases": phases(timings_by_rank),
        "wall_clock": _wall_clock(all_step_times, timings_by_rank),
        "time_lost": round(min(lost / wall, 1.0), 4) if wall else 0.0,
        "windows": windows,
        "named": [
            {"rank": rank, "cause": cause, "windows": count}
            for (rank, cause), count in sorted(named.items(), key=lambda item: -item[1])[:64]
        ],
    }
    if score is None:
        return content
    causes = {each.rank: each.cause for each in score.stragglers}
    content["step_time"], content["stragglers_cost"] = round(score.step_time, 6), round(score.lost, 4)
    content["stragglers"] = [
        {
            "rank": each.rank,
            "cause": each.cause,
            "host": hosts[each.rank],
            "excess": round(each.excess, 6),
            "ratio": round(float(score.ratios[each.rank]), 3),
            "advice": _STEADY[each.cause],
        }
        for each in score.stragglers
    ]
    healthy_hosts = {host for rank, host in enumerate(hosts) if rank not in causes}
    slow = [host for host in dict.fromkeys(hosts[rank] for rank in causes) if host not in healthy_hosts]
    content["slow_hosts"] = [host for host in slow if hosts.count(host) > 1]
    if score.moving_cause:
        content["moving"] = {
            "cause": score.moving_cause,
            "cost": round(score.moving_lost, 4),
            "advice": _MOVING[score.moving_cause],
        }
    worst = sorted(range(len(job)), key=lambda rank: (rank not in causes, -score.ratios[rank]))
    content["ranks"] = [_row(rank, hosts[rank], score, causes.get(rank)) for rank in worst[:_MOST_STORED]]
    content["median"] = _row(worst[len(job) // 2], hosts[worst[len(job) // 2]], score, None)
    return content


def _row(rank: int, host: str, score: Score, cause: str | None) -> dict[str, Any]:
    times = {name: round(float(seconds), 6) for name, seconds in zip(SECTIONS, score.means[rank], strict=True)}
    return {"rank": rank, "hostname": host, "ratio": round(float(score.ratios[rank]), 3), "cause": cause, **times}


def _by_phase(timings_by_rank: Mapping[int, RankTimings]) -> dict[str, dict[int, Timing]]:
    timings: dict[str, dict[int, Timing]] = {}
    for rank, rank_timings in timings_by_rank.items():
        for name, timing in rank_timings.phases.items():
            if name != TRAINING:
                timings.setdefault(name, {})[rank] = timing
    return timings


def phases(timings_by_rank: Mapping[int, RankTimings]) -> dict[str, Any]:
    return {
        name: {
            "count": max(timing.count for timing in by_rank.values()),
            "median": round(statistics.median_low(timing.total for timing in by_rank.values()), 3),
            "slowest": [
                {
                    "rank": rank,
                    "total": round(timing.total, 3),
                    "last": round(timing.last, 3),
                    "longest": round(timing.longest, 3),
                }
                for rank, timing in sorted(by_rank.items(), key=lambda item: -item[1].total)[:16]
            ],
        }
        for name, by_rank in _by_phase(timings_by_rank).items()
    }


def _wall_clock(all_step_times: Sequence[StepTimes], timings_by_rank: Mapping[int, RankTimings]) -> dict[str, float]:
    """Seconds, averaged over the ranks."""
    if not all_step_times:
        return {}
    stepping, wall = (
        statistics.fmean(s.stepping for s in all_step_times),
        statistics.fmean(s.wall for s in all_step_times),
    )
    means = [sum(column) for column in zip(*(step_times.means for step_times in all_step_times), strict=False)]
    parts = (
        {name: stepping * mean / sum(means) for name, mean in zip(SECTIONS, means, strict=False)}
        if sum(means)
        else {"steps": stepping}
    )
    rest = max(wall - stepping, 0.0)
    phases = {
        name: sum(t.total for t in by_rank.values()) / len(all_step_times)
        for name, by_rank in _by_phase(timings_by_rank).items()
    }
    scale = min(1.0, rest / sum(phases.values())) if sum(phases.values()) else 1.0  # phases may lie inside each other
    parts.update({f"{name} (phase)" if name in parts else name: scale * seconds for name, seconds in phases.items()})
    parts["outside steps"] = rest - scale * sum(phases.values())
    return {name: round(seconds, 3) for name, seconds in parts.items()}
