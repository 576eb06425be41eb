"""Describe the branches that the ranks took where their histories part, and the evidence on each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

from lightning_collguard._internals.protocol.messages import Evidence, RankView, Site, TrainerState
from lightning_collguard._internals.utils.text import name_ranks
from lightning_collguard.diagnosis import callers
from lightning_collguard.diagnosis.callers import Caller
from lightning_collguard.diagnosis.operations import label

MAX_NAMED = 4
"""How many branches, keys or values a verdict lists."""
LOADER_LENGTH = "the number of"
"""How the name of a loader's length begins, among a rank's settings."""


@dataclass(frozen=True, eq=False)
class Branch:
    """The ranks that did the same thing where the histories part."""

    ranks: tuple[RankView, ...]
    site: Site | None
    """The collective that these ranks called there; ``None`` if they have stopped calling collectives."""
    before: tuple[Site, ...] = ()
    """The collectives that one of these ranks called before that point."""
    detail: str = ""
    """These words set the call apart from another branch's that has the same name and line."""

    @property
    def step(self) -> int:
        return max(view.heartbeat.step for view in self.ranks)

    @property
    def steps(self) -> int:
        return max(view.heartbeat.steps - view.heartbeat.earlier_steps for view in self.ranks)

    @property
    def batches(self) -> int:
        return max(view.heartbeat.batches for view in self.ranks)

    @property
    def exhausted(self) -> bool:
        """Return whether all these ranks are at the end of their data."""
        return all(view.heartbeat.data_exhausted for view in self.ranks)

    @property
    def called_by_user(self) -> bool:
        """Return whether the user's code asked for this collective, which is then not part of a step's routine."""
        return self.site is not None and bool(self.site.via)

    @property
    def from_own_line(self) -> bool:
        """Return whether a line of the user's made the call, and not the Trainer on the user's behalf."""
        return self.called_by_user and self.site is not None and not self.site.by_trainer

    @property
    def under_rank_test(self) -> bool:
        return self.site is not None and self.site.conditional

    @property
    def is_first_of_its_kind(self) -> bool:
        """Return whether these ranks have made such a call before, but never from this place."""
        alike = [site for site in self.before if site.name == self.name]
        return self.site is not None and bool(alike) and all(site.key != self.site.key for site in alike)

    @property
    def is_repeat(self) -> bool:
        """Return whether these ranks have made this call before, from the same place."""
        return self.site is not None and any(site.key and site.key == self.site.key for site in self.before)

    def has_followed(self, other: Branch) -> bool:
        """Return whether these ranks have made their call before, straight after that of ``other``."""
        if self.site is None or other.site is None or not self.site.key:
            return False
        call = (other.site.via, other.site.frames)
        return any((one.via, one.frames) == call and two.key == self.site.key for one, two in pairwise(self.before))

    def loop_left(self, other: Branch) -> str:
        """Return where a loop begins that these ranks have come out of and ``other`` is still in, or ``""``."""
        if self.site is None or other.site is None:
            return ""
        return next((loop for loop in other.site.blocks if loop in self.site.passed_loops), "")

    @property
    def name(self) -> str:
        return self.site.name if self.site else ""

    @property
    def caller(self) -> Caller:
        return callers.named(self.name)

    @property
    def trainers(self) -> list[TrainerState]:
        """The state of the Trainer, from each rank that has sent it."""
        return [view.evidence.trainer for view in self.ranks if view.evidence and view.evidence.trainer]

    @property
    def epoch(self) -> int:
        """The Trainer's epoch; 0 under Fabric."""
        return max((state.epoch for state in self.trainers), default=0)

    @property
    def setup(self) -> Mapping[str, str]:
        return next((view.evidence.setup for view in self.ranks if view.evidence), {})

    @property
    def logged_key(self) -> str:
        return self._while_in_call.logged_key

    @property
    def list_states(self) -> Mapping[str, int]:
        return self._while_in_call.list_states

    @property
    def who(self) -> str:
        return name_ranks(view.rank for view in self.ranks)

    @property
    def has_history(self) -> bool:
        """Return whether some of these ranks have sent their calls. A rank that has exited cannot."""
        return any(view.evidence and view.evidence.traces for view in self.ranks)

    @property
    def stack(self) -> tuple[str, ...]:
        """Return the whole stack of a rank that is still in this call, innermost first."""
        return self._while_in_call.stack

    @property
    def where(self) -> str:
        return f"{self._line}{self.detail}"

    @property
    def call(self) -> str:
        """Return the name and the line of the call, which other branches may share."""
        return f"{self.name or label(self.site.op)}{self._line}" if self.site else "no more collectives"

    @property
    def _line(self) -> str:
        """Return the user's line, after " at ". In the Trainer's loop that is only the line of ``fit()``."""
        if self.site is None or not self.site.frames:
            return ""
        return "" if self.site.by_trainer and self.caller is not callers.TRAINER_CALL else f" at {self.site.frames[0]}"

    @property
    def doing(self) -> str:
        return f"{self.call}{self.detail}"

    @property
    def doing_with_key(self) -> str:
        """What these ranks are doing, with the key that a synced ``self.log`` is reducing."""
        return f"{self.name} of {self.logged_key!r}{self.where}" if self.logged_key else self.doing

    @property
    def counts(self) -> str:
        heartbeat = min((view.heartbeat for view in self.ranks), key=lambda heartbeat: heartbeat.step)
        fetched = f", {heartbeat.batches} batches fetched" if heartbeat.batches else ""
        return f"{heartbeat.step} steps{fetched}"

    @property
    def _while_in_call(self) -> Evidence:
        """The evidence of a rank whose stack is still in this call. After a stray that paired, it has moved on."""
        for view in self.ranks:
            call = view.evidence and view.evidence.current_call
            if view.evidence and call and self.site and (call.via, call.frames) == (self.site.via, self.site.frames):
                return view.evidence
        return Evidence()


def told_apart(branches: Sequence[Branch]) -> tuple[Branch, ...]:
    """Return the branches, with a ``detail`` on each that would otherwise be described in the same words as another."""
    alike: dict[str, list[Branch]] = defaultdict(list)
    for branch in branches:
        alike[branch.call].append(branch)
    detailed = {}
    for group in (group for group in alike.values() if len(group) > 1):
        details: list[list[str]] = [[] for _ in group]
        for phrases in _differences(group):
            if len(set(zip(map(tuple, details), phrases, strict=True))) > len(set(map(tuple, details))):
                details = [[*old, new] for old, new in zip(details, phrases, strict=True)]
        for branch, words in zip(group, details, strict=True):
            detailed[branch] = replace(branch, detail=f" ({', '.join(words)})")
    return tuple(detailed.get(branch, branch) for branch in branches)


def _differences(group: Sequence[Branch]) -> Iterator[Sequence[str]]:
    """Yield a phrase for each branch, for every way in which their calls might differ. The most telling comes first."""
    sites = [branch.site or Site("") for branch in group]
    for frames in zip_longest(*(site.frames for site in sites)):
        yield [f"reached from {frame}" if frame else "called directly" for frame in frames]
    for frames in zip_longest(*(site.in_optimizer for site in sites)):
        yield [f"by way of {frame}" if frame else "by another way" for frame in frames]
    yield [f"in its {label(site.op)}" for site in sites]
    yield [f"with {site.shape or 'no tensor'}" for site in sites]
    if all(branch.stack for branch in group):
        for frames in zip_longest(*(branch.stack for branch in group)):
            yield [f"by way of {frame}" if frame else "called directly" for frame in frames]
    yield [f"from call stack {number} of {len(group)}" for number in range(1, len(group) + 1)]


@dataclass(frozen=True)
class Divergence:
    """The branches that the ranks took."""

    branches: tuple[Branch, ...]
    guilty: tuple[Branch, ...]
    """The branches that left the common path. There are none when the histories do not say."""
    earlier: int = 0
    """How many collectives before the hang the histories first differ."""
    incomplete: bool = False
    """Some rank's call sites are missing, so nobody is to be blamed."""

    @property
    def innocent(self) -> Branch | None:
        """The branch that kept to the common path, if the histories say which."""
        return next((branch for branch in self.branches if branch not in self.guilty), None) if self.guilty else None

    def blames_only(self, branch: Branch) -> bool:
        return self.guilty == (branch,)

    def others(self, branch: Branch) -> list[Branch]:
        return [other for other in self.branches if other is not branch]

    def split(self, test: Callable[[Branch], bool]) -> tuple[list[Branch], list[Branch]]:
        """Return the branches that pass ``test``, and those that do not."""
        passed = [branch for branch in self.branches if test(branch)]
        return passed, [branch for branch in self.branches if branch not in passed]

    def different_settings(self) -> dict[str, str]:
        """Describe each setting that is not the same on all ranks that sent theirs, by its name."""
        views = [view for branch in self.branches for view in branch.ranks]
        setups = {view.rank: view.evidence.setup for view in views if view.evidence and view.evidence.setup}
        differences = {}
        for name in dict.fromkeys(name for setup in setups.values() for name in setup):
            by_value: dict[str, list[int]] = defaultdict(list)
            for rank, setup in sorted(setups.items()):
                if name in setup or not name.startswith(LOADER_LENGTH):  # a rank may not have got to that loader yet
                    by_value[setup.get(name, "unset")].append(rank)
            if len(by_value) > 1:
                values = [f"{value} on {name_ranks(ranks)}" for value, ranks in by_value.items()]
                differences[name] = f"{name} is {' and '.join(values[:MAX_NAMED])}"
        return differences

    def outliers(self) -> list[Branch]:
        """Return all but the branch that most ranks took; none if there is no such branch.

        This is only for sizes, where no rank has left a path and the odd one out is where to look.
        """
        total = sum(len(branch.ranks) for branch in self.branches)
        usual, rest = self.split(lambda branch: 2 * len(branch.ranks) > total)
        return rest if usual else []
