"""The ways that the ranks took where their histories part, and what the evidence says about each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lightning_collguard.diagnosis import callers
from lightning_collguard.diagnosis.callers import Caller
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import Evidence, RankView, Site, TrainerState
from lightning_collguard.utils.text import name_ranks


@dataclass(frozen=True, eq=False)
class Branch:
    """The ranks that did the same thing where the histories part."""

    ranks: tuple[RankView, ...]
    site: Site | None
    """``None``: they have stopped calling collectives."""
    before: tuple[Site, ...] = ()
    """What one of them called up to there."""

    @property
    def step(self) -> int:
        return max(view.heartbeat.step for view in self.ranks)

    @property
    def steps(self) -> int:
        return max(view.heartbeat.steps for view in self.ranks)

    @property
    def batches(self) -> int:
        return max(view.heartbeat.batches for view in self.ranks)

    @property
    def exhausted(self) -> bool:
        """Whether all these ranks are at the end of their data."""
        return all(view.heartbeat.data_exhausted for view in self.ranks)

    @property
    def called_by_user(self) -> bool:
        """Whether the user's code asked for this collective, which is then not part of a step's routine."""
        return self.site is not None and bool(self.site.via)

    @property
    def under_rank_test(self) -> bool:
        return self.site is not None and self.site.conditional

    @property
    def is_first_of_its_kind(self) -> bool:
        """Whether these ranks have made such a call before, but never from this place."""
        alike = [site for site in self.before if site.name == self.name]
        return self.site is not None and bool(alike) and all(site.key != self.site.key for site in alike)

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
    def where(self) -> str:
        """The user's line, after " at ". The line of ``trainer.fit()`` would say nothing."""
        return f" at {self.site.frames[0]}" if self.site and self.site.frames and not self.site.by_trainer else ""

    @property
    def doing(self) -> str:
        return f"{self.name or label(self.site.op)}{self.where}" if self.site else "no more collectives"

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


@dataclass(frozen=True)
class Divergence:
    """The branches that the ranks took."""

    branches: tuple[Branch, ...]
    guilty: tuple[Branch, ...]
    """Empty when the histories do not say."""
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

    def outliers(self) -> list[Branch]:
        """Return all but the branch that most ranks took; none if there is no such branch.

        This is only for sizes, where no rank has left a path and the odd one out is where to look.
        """
        total = sum(len(branch.ranks) for branch in self.branches)
        usual, rest = self.split(lambda branch: 2 * len(branch.ranks) > total)
        return rest if usual else []
