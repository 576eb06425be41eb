"""Compare the ranks' fingerprints. Only those that were taken at the same point of training are compared.

A program may give each rank its own weights for part of a step, as weight noise and SAM do, and the guard cannot know
which part. So a parameter has drifted only if it differs at every moment at which it was seen between two updates.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lightning_collguard._internals.utils.text import from_spans
from lightning_collguard.drift.fingerprints import (
    BATCHES_COMPARED,
    Check,
    Fingerprints,
    Moment,
    Series,
    Summary,
    SyncedKeys,
    UpdateRole,
    row,
    unpack,
)

T = TypeVar("T")
Checks = Mapping[int, Check]
"""The checks that the ranks took at one point, by rank."""

_ROUNDING = 1e-7
"""The relative error of one operation in float32."""
_SMALLEST_SCALE = 1.0
"""A parameter near zero gets the allowance of one this large. Noise leaves rounding errors of its own size."""
_MAX_GROUPS = 8
"""A rank's value is compared with this many others at most, so that the time is linear in the number of ranks."""


@dataclass(frozen=True)
class Drift:
    """The first thing that differs between replicas."""

    series: Series
    checks: Checks
    groups: Sequence[Sequence[int]]
    """The sets of ranks that agree with each other."""
    last_equal: Check | None
    setting: str = ""
    """The setting that differs. Otherwise it is ``parameters``."""
    parameters: Sequence[str] = ()
    role: UpdateRole = UpdateRole.TRAINED
    """This is the role of the first of those parameters."""
    from_the_start: bool = False
    """The difference was there before the first update."""
    after_load: bool = False
    """The difference was first seen just after a checkpoint had been loaded."""


@dataclass(frozen=True)
class KeyMismatch:
    """Ranks that have reduced different keys together."""

    step: int
    ranks_by_key: Mapping[str, Sequence[int]]


def find_drift(job: Mapping[int, Fingerprints]) -> Drift | None:
    """Return the earliest difference between the replicas of some optimizer, given each rank's fingerprints."""
    for by_rank in _complete_series(job):
        points: dict[tuple[int, bool], dict[int, Check]] = defaultdict(dict)
        for rank, series in by_rank.items():
            for check in series.checks:
                points[check.updates, not check.at_epoch_end][rank] = check
        common = [points[point] for point in sorted(points) if len(points[point]) == len(by_rank)]
        for index, checks in enumerate(common):
            earlier = common[:index]
            if drift := _compare_settings(by_rank, checks, earlier) or _compare_weights(by_rank, checks, earlier):
                return drift
    return None


def find_key_mismatch(job: Mapping[int, Fingerprints], world_size: int) -> KeyMismatch | None:
    """Return a reduction of logged values in which the ranks gave different keys."""
    points: dict[str, dict[int, SyncedKeys]] = defaultdict(dict)
    for rank, fingerprints in job.items():
        for keys in fingerprints.keys:
            points[keys.point][rank] = keys
    complete = (by_rank for by_rank in points.values() if len(by_rank) == world_size)
    return next(filter(None, map(_compare_keys, complete)), None)


def find_same_batches(job: Mapping[int, Fingerprints]) -> list[int]:
    """Return the data-parallel ranks, if all of them were given the same batches."""
    for by_rank in _complete_series(job):
        batches = {series.batches for series in by_rank.values()}
        # Batches that never change are placeholders, as in a benchmark, or where the step makes its own data.
        same = len(batches) == 1 and len(set(batches.pop())) == BATCHES_COMPARED
        if same and len({series.data_rank for series in by_rank.values()}) > 1:
            return sorted(by_rank)
    return []


def _complete_series(job: Mapping[int, Fingerprints]) -> Iterator[dict[int, Series]]:
    """Yield, by rank, each series that all of its members have sent."""
    found: dict[Hashable, dict[int, Series]] = defaultdict(dict)
    for rank in sorted(job):
        for series in job[rank].series:
            found[series.name, series.members][rank] = series
    for by_rank in found.values():
        if list(by_rank) == from_spans(next(iter(by_rank.values())).members):
            yield by_rank


def _compare_settings(by_rank: Mapping[int, Series], checks: Checks, earlier: Sequence[Checks]) -> Drift | None:
    first = min(checks)
    for name in checks[first].settings:
        values = {rank: check.settings[name] for rank, check in checks.items() if name in check.settings}
        groups = _group_by_agreement(values, lambda one, other: math.isclose(one, other, rel_tol=10 * _ROUNDING))
        if len(groups) > 1:
            return Drift(
                series=by_rank[first],
                checks=checks,
                groups=groups,
                last_equal=earlier[-1][first] if earlier else None,
                setting=name,
                from_the_start=not checks[first].updates,
                after_load=any(check.after_load for check in checks.values()),
            )
    return None


def _compare_weights(by_rank: Mapping[int, Series], checks: Checks, earlier: Sequence[Checks]) -> Drift | None:
    parts: dict[Hashable, list[int]] = defaultdict(list)
    for rank, series in by_rank.items():
        parts[series.part, series.parameters].append(rank)
    for ranks in parts.values():
        are_identical = len({checks[rank].weights for rank in ranks}) == 1
        if not are_identical and (drift := _compare_part(by_rank, ranks, checks, earlier)):
            return drift
    return None


def _compare_part(
    by_rank: Mapping[int, Series], ranks: Sequence[int], checks: Checks, earlier: Sequence[Checks]
) -> Drift | None:
    """Compare the weights of ``ranks``, which hold the same part of the model."""
    series, updates = by_rank[ranks[0]], checks[ranks[0]].updates
    # Each rank is taken to make its own rounding errors, as different processors do. Those add up like a random walk.
    tolerance = _ROUNDING * (32 + 4 * math.sqrt(max(updates, 0)))
    now = _summaries(checks, ranks)
    before = next((_summaries(old, ranks) for old in reversed(earlier) if old[ranks[0]].updates < updates), None)
    latest = [checks[rank] for rank in ranks]
    seen = [each[rank] for each in (*earlier, checks) for rank in ranks]
    lengths = {len(data or check.weights) for check in seen for data in (check.weights, *check.samples.values())}
    if len(lengths) > 1 or len(now[ranks[0]]) != len(series.parameters):
        return None
    moments = [moment for moment in Moment if all(moment in checks[rank].samples for rank in ranks)]
    samples = [_summaries(checks, ranks, moment) for moment in moments]

    def should_be_equal(index: int) -> bool:
        """A parameter that changes without being trained is used as a buffer."""
        trained = any(now[rank][index].role != UpdateRole.UNTRAINED for rank in ranks)
        return trained or (before is not None and all(now[rank][index] == before[rank][index] for rank in ranks))

    def differs(rows: Mapping[int, Sequence[Summary]], index: int) -> bool:
        return not all(_agree(rows[ranks[0]][index], rows[rank][index], tolerance) for rank in ranks[1:])

    def is_lasting(index: int) -> bool:
        """Return whether the samples rule out that the program takes this parameter's difference away again."""
        if checks[ranks[0]].at_epoch_end:  # it may be the last check of all, so it goes by what earlier steps did
            return any(check.samples for check in seen) and _holds_still(seen, index)
        # With no loader of torch's, nothing shows when a batch is over, and noise might be taken away just then.
        return Moment.AFTER_UPDATE in moments and (Moment.BETWEEN_BATCHES in moments or _holds_still(latest, index))

    indices = range(len(series.parameters))
    differing = [index for index in indices if all(differs(rows, index) for rows in (now, *samples))]
    if not (differing := [index for index in differing if is_lasting(index) and should_be_equal(index)]):
        return None
    first = differing[0]
    were_equal = [index for index, old in enumerate(earlier) if not differs(_summaries(old, ranks), first)]
    last_equal = earlier[were_equal[-1]][ranks[0]] if were_equal else None
    first_seen = [*earlier, checks][were_equal[-1] + 1 if were_equal else 0]
    # Where the program changes the weights between updates, an earlier difference may have been a passing one.
    holds_still = _holds_still(latest, first)
    return Drift(
        series=series,
        checks={rank: checks[rank] for rank in ranks},
        groups=_group_by_agreement(
            {rank: now[rank][first] for rank in ranks}, lambda one, other: _agree(one, other, tolerance)
        ),
        last_equal=last_equal,
        parameters=[series.parameters[index] for index in differing],
        role=UpdateRole(min(max(now[rank][first].role for rank in ranks), UpdateRole.UNREDUCED)),
        from_the_start=holds_still and not first_seen[ranks[0]].updates,
        after_load=holds_still and any(first_seen[rank].after_load for rank in ranks),
    )


def _holds_still(checks: Iterable[Check], index: int) -> bool:
    """Return whether a parameter has the same value in each of these checks as in that check's samples."""
    return all(
        row(data, index) == row(check.weights, index) for check in checks for data in check.samples.values() if data
    )


def _summaries(checks: Checks, ranks: Sequence[int], moment: Moment | None = None) -> dict[int, list[Summary]]:
    """Return each rank's summaries from its sample at ``moment``, or from the check itself."""
    packed = {rank: (moment is not None and checks[rank].samples[moment]) or checks[rank].weights for rank in ranks}
    unpacked = {data: unpack(data) for data in set(packed.values())}
    return {rank: unpacked[data] for rank, data in packed.items()}


def _agree(one: Summary, other: Summary, tolerance: float) -> bool:
    are_finite = [all(map(math.isfinite, each)) for each in (one, other)]
    if not all(are_finite):
        return not any(are_finite)
    allowed = tolerance * (max(one.norm, other.norm, _SMALLEST_SCALE) + abs(one.total) + abs(one.half_total))
    return abs(one.total - other.total) <= allowed and abs(one.half_total - other.half_total) <= allowed


def _group_by_agreement(values: Mapping[int, T], agree: Callable[[T, T], bool]) -> list[list[int]]:
    """Split the ranks into sets whose values agree, the largest first."""
    groups: list[list[int]] = []
    for rank, value in values.items():
        group = next((group for group in groups[:_MAX_GROUPS] if agree(values[group[0]], value)), None)
        if group is None:
            groups.append([rank])
        else:
            group.append(rank)
    return sorted(groups, key=len, reverse=True)


def _compare_keys(by_rank: Mapping[int, SyncedKeys]) -> KeyMismatch | None:
    ranks = sorted(by_rank)
    first = by_rank[ranks[0]]
    for in_one_reduction in zip(*(by_rank[rank].recent for rank in ranks), strict=False):
        if len(set(in_one_reduction)) > 1:
            return KeyMismatch(first.step, _ranks_by_key(dict(zip(ranks, in_one_reduction, strict=True))))
    if all(keys.totals == first.totals for keys in by_rank.values()):
        return None
    # The reduction is no longer among the recent ones. Name a key that each rank has reduced more often than another.
    least = {key: min(keys.totals.get(key, 0) for keys in by_rank.values()) for key in first.totals}
    extra = {rank: [key for key, count in by_rank[rank].totals.items() if count > least.get(key, 0)] for rank in ranks}
    named = _ranks_by_key({rank: keys[0] for rank, keys in extra.items() if keys})
    return KeyMismatch(first.step, named) if len(named) > 1 else None


def _ranks_by_key(keys: Mapping[int, str]) -> dict[str, list[int]]:
    ranks_by_key: dict[str, list[int]] = defaultdict(list)
    for rank, key in keys.items():
        ranks_by_key[key].append(rank)
    return dict(ranks_by_key)
