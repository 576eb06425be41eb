"""Report what the ranks' fingerprints show: each sort of fault once for the job, and never fatally."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lightning_collguard._internals.protocol.control import SilentFault
from lightning_collguard._internals.protocol.messages import TRAINING, Heartbeat, RankState, RankView
from lightning_collguard._internals.utils.log import log, never_waiting, warn_on_error
from lightning_collguard.diagnosis.findings import Finding, Verdict
from lightning_collguard.drift import comparison, explain_drift
from lightning_collguard.drift.comparison import KeyMismatch
from lightning_collguard.drift.fingerprints import Fingerprints
from lightning_collguard.guarding.leader.reporter import Reporter

_KEYS_HELD = 5.0
"""A key that only some ranks sync shows as a mismatch first, and then as a hang, whose verdict says more."""


class DriftTracker:
    """Compares fingerprints as they come in. Only the leader's heartbeat thread uses it.

    Args:
        reporter: Prints and writes.
        reported: What earlier leaders have reported.
    """

    def __init__(self, reporter: Reporter, reported: Sequence[SilentFault]) -> None:
        self.reported = tuple(reported)
        self._reporter = reporter
        self._compared: Mapping[int, Fingerprints] = {}
        self._mismatch: tuple[KeyMismatch, float] | None = None

    def follow(self, ranks: Sequence[RankView], fingerprints: Mapping[int, Fingerprints], now: float) -> None:
        """Report what is new. ``fingerprints`` is another object whenever some rank's have changed."""
        with warn_on_error("cannot compare the replicas, so drift will go unreported"):
            if fingerprints is not self._compared:
                self._compared = fingerprints
                self._compare(ranks, now)
            if self._mismatch is not None:
                mismatch, found_at = self._mismatch
                ended_well = all(view.state in (RankState.LEFT, RankState.EXITED) and not view.wait for view in ranks)
                if ended_well or now - found_at >= _KEYS_HELD:
                    self._mismatch = None
                    finding = explain_drift.describe_key_mismatch(mismatch)
                    self._announce(SilentFault.KEYS, finding, ranks, mismatch.step, "self.log")

    def _compare(self, ranks: Sequence[RankView], now: float) -> None:
        job = self._compared
        if SilentFault.BATCHES not in self.reported and (same := comparison.find_same_batches(job)):
            self.reported += (SilentFault.BATCHES,)
            with never_waiting():
                log(f"warning: {explain_drift.describe_same_batches(same)}")
        if SilentFault.DRIFT not in self.reported and (found := comparison.find_drift(job)):
            finding = explain_drift.describe_drift(found)
            self._announce(SilentFault.DRIFT, finding, ranks, explain_drift.step_of(found), TRAINING)
        is_wanted = SilentFault.KEYS not in self.reported and self._mismatch is None
        if is_wanted and (mismatch := comparison.find_key_mismatch(job, len(ranks))):
            self._mismatch = (mismatch, now)

    def _announce(self, fault: SilentFault, finding: Finding, ranks: Sequence[RankView], step: int, phase: str) -> None:
        """Report ``finding``, and show the ranks as they were at ``step``. Where they are now says nothing of it."""
        self.reported += (fault,)
        then = [
            RankView(Heartbeat(view.rank, view.heartbeat.host, phase=phase, step=step, rss=view.heartbeat.rss))
            for view in ranks
        ]
        self._reporter.warn(Verdict(finding, fatal=False), then)
