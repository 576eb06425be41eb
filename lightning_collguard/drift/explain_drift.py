"""Describe the faults that never hang: replicas that differ, keys that do not match, and unsharded data."""

from __future__ import annotations

from collections.abc import Sequence

from lightning_collguard._internals.utils.text import counted, name_ranks, sentence
from lightning_collguard.diagnosis.callers import SAME_LOSS
from lightning_collguard.diagnosis.findings import Certainty, Finding, VerdictKind
from lightning_collguard.drift.comparison import Drift, KeyMismatch
from lightning_collguard.drift.fingerprints import LEARNING_RATE, STEP_COUNT, UpdateRole

_MAX_LISTED = 4
_LOAD_ON_ALL = "Load the same checkpoint on every rank, with the optimizer's state."
_UPDATE_ON_ALL = "Decide to skip an update from a reduced value, so that all ranks skip it or none does."


def describe_drift(drift: Drift) -> Finding:
    """Say what differs, on which ranks, since when, and the likely cause. Culprits differ from a majority."""
    groups, step = drift.groups, step_of(drift)
    has_majority = 2 * len(groups[0]) > sum(map(len, groups))
    culprits = tuple(sorted(rank for group in groups[1:] for rank in group)) if has_majority else ()
    if drift.setting:
        values = (f"{drift.checks[group[0]].settings[drift.setting]:.7g} on {name_ranks(group)}" for group in groups)
        what = f"{sentence(drift.setting)} differs at step {step}: {_listed(list(values))}."
        cause, advice = _why_settings_differ(drift)
    else:
        everyone = name_ranks(rank for group in groups for rank in group)
        who = f"{name_ranks(culprits)} and {name_ranks(groups[0])}" if culprits else everyone
        others = len(drift.parameters) - 1
        more = f", as {'does' if others == 1 else 'do'} {counted(others, 'other parameter')}" if others else ""
        what = f"Parameter {drift.parameters[0]} differs between {who} at step {step}{more}."
        cause, advice = _why_weights_differ(drift)
    summary = " ".join(filter(None, [what, _since(drift), cause]))
    return Finding(VerdictKind.DRIFTED, culprits, f"replicas drifted by step {step}", summary, advice, Certainty.LIKELY)


def step_of(drift: Drift) -> int:
    """Return the step at which the difference was seen."""
    return min(check.step for check in drift.checks.values())


def describe_key_mismatch(mismatch: KeyMismatch) -> Finding:
    """Describe unrelated values that were reduced together. Nothing shows which key was meant."""
    keys = _listed([f"{key!r} on {name_ranks(ranks)}" for key, ranks in mismatch.ranks_by_key.items()])
    return Finding(
        kind=VerdictKind.DIVERGED,
        culprits=(),
        headline=f"ranks synced different keys by step {mismatch.step}",
        summary=f"self.log(..., sync_dist=True) reduced unrelated values together: {keys}. Reductions pair by their "
        "order and not by key, so the logged values are wrong.",
        advice="Log the same keys in the same order on every rank. For a key that only some ranks have, use a "
        "torchmetrics Metric, or leave out sync_dist.",
        certainty=Certainty.LIKELY,
    )


def describe_same_batches(ranks: Sequence[int]) -> str:
    """Return the warning for data that is not sharded."""
    return (
        f"all data-parallel ranks ({name_ranks(ranks)}) get the same batches. Unless each takes its own part of a "
        "batch later, they repeat each other's work. Shard the data by rank: an IterableDataset must do that itself, "
        "and any other dataset needs a DistributedSampler."
    )


def _since(drift: Drift) -> str:
    if (equal := drift.last_equal) is not None:
        return f"It was still equal {'as the epoch ended, ' if equal.at_epoch_end else ''}at step {equal.step}."
    return "It has differed since the start of this run." if drift.from_the_start else ""


def _skipped_updates(drift: Drift) -> str:
    """Return a sentence on the ranks that took more batches than the others to make as many updates, if any did."""
    batches = {rank: check.batches for rank, check in drift.checks.items()}
    fewest = min(batches.values())
    behind = [rank for rank, count in batches.items() if count > fewest]
    if not behind or not fewest or not any(set(group) <= set(behind) for group in drift.groups):
        return ""
    return f"Likely cause: {name_ranks(behind)} skipped optimizer.step(), and so took more batches to get this far."


def _why_settings_differ(drift: Drift) -> tuple[str, str]:
    if drift.after_load:
        return "Likely cause: the ranks have loaded different checkpoints, or only some have loaded one.", _LOAD_ON_ALL
    if drift.from_the_start:
        cause = "Likely cause: the optimizer was configured or restored differently on those ranks."
        return cause, f"Give every rank the same settings. {_LOAD_ON_ALL}"
    if skipped := _skipped_updates(drift):
        return skipped, _UPDATE_ON_ALL
    if drift.setting == STEP_COUNT:
        return "Likely cause: some ranks skipped an update, or reset or loaded the optimizer's state.", _UPDATE_ON_ALL
    if drift.setting.startswith(LEARNING_RATE) and (key := drift.series.monitored):
        cause = f"Likely cause: ReduceLROnPlateau monitors {key!r}, and each rank has its own value of that."
        return cause, f"Log it with self.log({key!r}, ..., sync_dist=True)."
    return (
        "Likely cause: a scheduler, such as ReduceLROnPlateau, follows a value that each rank computes for itself, or "
        "is stepped on only some ranks.",
        "Step the scheduler on every rank, and reduce any value that it follows first.",
    )


def _why_weights_differ(drift: Drift) -> tuple[str, str]:
    if drift.from_the_start or drift.after_load or drift.role is UpdateRole.UNTRAINED:
        return (
            "Likely cause: weights were loaded or initialised after the model was set up, and not alike on all ranks.",
            "Load the same weights on every rank, or do it before the model is set up, when DDP copies rank 0's.",
        )
    if drift.role is UpdateRole.UNREDUCED:
        return (
            "Likely cause: it was unfrozen or replaced after the model was wrapped, so DDP does not reduce its "
            "gradient.",
            "Have it in place, with requires_grad=True, when the model is set up, or set the model up again.",
        )
    if skipped := _skipped_updates(drift):
        return skipped, _UPDATE_ON_ALL
    if drift.series.is_manual and all(check.bypassed for check in drift.checks.values()):
        return (
            "Likely cause: training_step runs its backward pass without self.manual_backward(), so gradients are never "
            "reduced.",
            "Call self.manual_backward(loss) in place of loss.backward().",
        )
    if not drift.series.in_trainer and all(check.bypassed for check in drift.checks.values()):
        return (
            "Likely cause: the forward pass bypasses the DDP wrapper, so gradients are never reduced.",
            "Call the module that fabric.setup() returned, and not the original or its .module.",
        )
    if drift.series.follows_loss:
        return "Likely cause: LBFGS chooses its step by the closure's loss, and each rank has its own.", SAME_LOSS
    advice = "Make any change to gradients or weights, such as noise, a reset or a skipped update, alike on all ranks."
    if drift.series.is_manual:
        advice = f"Run every backward pass with self.manual_backward(loss), and none with loss.backward(). {advice}"
    elif not drift.series.in_trainer:
        advice = f"Run every forward pass through the wrapped model. {advice}"
    cause = "Likely cause: the ranks apply different gradients, or something changes the weights on only some of them."
    return cause, advice


def _listed(items: Sequence[str]) -> str:
    hidden = len(items) - _MAX_LISTED
    return "; ".join(items[:_MAX_LISTED]) + (f"; and {hidden} more" if hidden > 0 else "")
