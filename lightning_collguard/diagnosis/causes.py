"""The causes of a divergence that the evidence can show outright. Each function returns one, or ``None``.

``find`` tries them in turn. Where none applies, ``explain_divergence`` says only what each rank did.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lightning_collguard.diagnosis import callers
from lightning_collguard.diagnosis.branches import Branch, Divergence
from lightning_collguard.diagnosis.operations import label
from lightning_collguard.protocol.messages import SIGNAL, TRAINING
from lightning_collguard.utils.text import counted, name_ranks, sentence

_MAX_NAMED = 4
_LOGGING = (callers.SYNCED_LOG, callers.LOGGED_METRIC)
_SAME_BATCHES = (
    "Give every rank the same number of batches: seed any split or filter alike on all ranks, and pad or trim the data "
    "(DistributedSampler, limit_train_batches, limit_val_batches)."
)
_KEEP_BACKWARD = (
    "Run backward through the model on every rank in every step. To drop a batch, multiply its loss by 0, "
    "or have all ranks agree to skip it (strategy.reduce_boolean_decision)."
)


class Cause(NamedTuple):
    """Why the ranks parted, and the fix."""

    guilty: Sequence[Branch]
    summary: str
    advice: str


def signalled(divergence: Divergence) -> Cause | None:
    """Lightning's signal handler ran on some ranks only."""
    ranks = [view.rank for branch in divergence.branches if branch.name == SIGNAL for view in branch.ranks]
    if not ranks:
        return None
    summary = (
        f"Lightning's handler of SIGTERM or SLURM's requeue signal calls a collective. On {name_ranks(ranks)} it ran "
        "while the others were at another point of the step, or had no signal."
    )
    return Cause((), summary, "No rank's code is at fault. Start the job again from its latest checkpoint.")


def two_threads(divergence: Divergence) -> Cause | None:
    """On some ranks a second thread got to the group first, and on others the training thread."""
    threaded, rest = divergence.split(lambda branch: bool(branch.site and branch.site.second_thread))
    rest = [branch for branch in rest if branch.site]
    if not threaded or not any(map(_has_second_thread, rest)):
        return None
    second, main = threaded[0], rest[0]
    summary = (
        f"Two threads call collectives on one process group, and took turns in different orders: on {second.who} a "
        f"second thread came first, in {second.doing}, and on {main.who} the training thread, in {main.doing}."
    )
    how = "async_save(..., process_group=group)" if second.caller is callers.ASYNC_SAVE else "its collectives"
    advice = f'Give the second thread a group of its own: make dist.new_group(backend="gloo") on all ranks, for {how}.'
    return Cause((), summary, advice)


def told_to_stop(divergence: Divergence) -> Cause | None:
    """Some ranks set ``trainer.should_stop``, and left the loop that the others are still in."""
    stopping, rest = divergence.split(lambda branch: all(state.should_stop for state in branch.trainers))
    if not stopping or not rest or not all(branch.trainers for branch in divergence.branches):
        return None
    if any(state.should_stop for branch in rest for state in branch.trainers) or any(b.under_rank_test for b in rest):
        return None
    summary = f"trainer.should_stop is set on {_who(stopping)} only, while {_who(rest)} went on to {rest[0].doing}."
    advice = (
        "Lightning does not share that flag. On every rank, set "
        "trainer.should_stop = trainer.strategy.reduce_boolean_decision(stop, all=False)."
    )
    return Cause(stopping, summary, advice)


def callback_on_some(divergence: Divergence) -> Cause | None:
    """A callback that calls collectives was given to some ranks only."""
    for branch in divergence.branches:
        name, rest = f"the {branch.name} callback", divergence.others(branch)
        if name in branch.setup and rest and all(other.setup and name not in other.setup for other in rest):
            summary = f"Only {branch.who} has {name}, which waits for every rank."
            return Cause([branch], summary, branch.caller.fix)
    return None


def progress_bar(divergence: Divergence) -> Cause | None:
    """The progress bar, which only one rank has, reduced the epoch's values before the module's hook ran."""
    bars, rest = divergence.split(lambda branch: branch.caller is callers.PROGRESS_BAR and len(branch.ranks) == 1)
    if len(bars) != 1 or len(rest) != 1 or not rest[0].called_by_user or rest[0].under_rank_test:
        return None
    bar, other = bars[0], rest[0]
    if bar.step != other.step or (other.site and other.site.by_trainer):
        return None
    summary = (
        f"The progress bar, which only {bar.who} has, reduces the epoch's synced values{_key(bar)} before "
        f"on_train_epoch_end; the other ranks do that after it. So that reduction met {other.doing} on {other.who}."
    )
    return Cause(bars, summary, callers.PROGRESS_BAR.fix)


def ended_epoch_early(divergence: Divergence) -> Cause | None:
    """Some ranks began the next epoch while the others, after as many steps, still had batches in this one."""
    if len(divergence.branches) != 2 or not all(branch.trainers for branch in divergence.branches):
        return None
    behind, ahead = sorted(divergence.branches, key=lambda branch: branch.trainers[0].epoch)
    epochs = [{state.epoch for state in branch.trainers} for branch in (behind, ahead)]
    if max(epochs[0]) >= min(epochs[1]) or ahead.site is None or not ahead.site.by_trainer:
        return None
    if behind.under_rank_test or behind.exhausted or ahead.steps > behind.steps:
        return None
    summary = (
        f"{sentence(ahead.who)} ran out of batches or ended an epoch early: at step {behind.step}, {ahead.who} had got "
        f"to epoch {min(epochs[1])}, and {behind.who} to epoch {max(epochs[0])}. So {ahead.doing} met {behind.doing}."
    )
    return Cause([ahead], summary, _SAME_BATCHES)


def uneven_list_state(divergence: Divergence) -> Cause | None:
    """Some ranks are still gathering a metric's list, tensor by tensor, and the others have got to its end."""
    longer, rest = divergence.split(lambda branch: bool(branch.site and branch.list_states))
    if len(longer) != 1 or not rest:
        return None
    branch, site = longer[0], longer[0].site
    assert site is not None
    if not all(
        other.before and other.before[-1].via == site.via and other.before[-1].frames == site.frames for other in rest
    ):
        return None
    state, length = max(branch.list_states.items(), key=lambda item: item[1])
    summary = (
        f"A metric's list state has different lengths: {state} has {counted(length, 'tensor')} on {branch.who}, and "
        f"fewer on {_who(rest)}. torchmetrics gathers it one tensor at a time, in {branch.doing}."
    )
    advice = 'Add that state with dist_reduce_fx="cat", or update the metric equally often on every rank.'
    return Cause(divergence.outliers(), summary, advice)


def different_shapes(divergence: Divergence) -> Cause | None:
    """All ranks made the same call, with tensors of different shapes."""
    sites = [branch.site for branch in divergence.branches if branch.site]
    if len(sites) < max(len(divergence.branches), 2) or len({site.shape for site in sites}) < 2:
        return None
    if len({(label(site.op), site.key) for site in sites}) > 1:
        return None
    first = divergence.branches[0]
    sizes = "; ".join(f"{b.site.shape} on {b.who}" for b in divergence.branches[:_MAX_NAMED] if b.site)
    summary = f"The ranks passed different sizes to {first.doing if sites[0].key else label(sites[0].op)}: {sizes}."
    if not first.called_by_user:
        return Cause(divergence.guilty, summary, "Run the same modules, in the same order, on every rank.")
    advice = "Pad the tensors to one shape, or exchange them with torch.distributed.all_gather_object."
    return Cause(divergence.guilty or divergence.outliers(), summary, advice)


def out_of_batches(divergence: Divergence) -> Cause | None:
    """The guilty ranks are at the end of their data, and the others have more."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or innocent.site is None or any(b.under_rank_test or not b.exhausted for b in guilty):
        return None
    # A rank in a backward pass has fetched that batch, so equal counts there mean that the others had it too.
    fetched_more = innocent.batches > max(branch.batches for branch in guilty)
    if not fetched_more and (innocent.exhausted or (innocent.caller is callers.BACKWARD and innocent.batches)):
        return None
    stage = innocent.ranks[0].heartbeat.phase
    where = f" in {stage}" if stage in ("validation", "test", "predict") else ""
    return Cause(guilty, _compare(guilty, f"ran out of batches{where}", innocent), _SAME_BATCHES)


def skipped_backward(divergence: Divergence) -> Cause | None:
    """The others are reducing gradients, and the guilty ranks have gone past that."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or innocent.caller is not callers.BACKWARD or any(b.under_rank_test for b in guilty):
        return None
    for branch in guilty:
        went_past = branch.batches > innocent.batches or branch.steps > innocent.steps or branch.exhausted
        if not went_past:
            return None
    what = "skipped a backward pass, or left some parameters without a gradient"
    return Cause(guilty, _compare(guilty, what, innocent), _KEEP_BACKWARD)


def logged_on_some(divergence: Divergence) -> Cause | None:
    """Some ranks are reducing logged values, and have logged keys that the others have not."""
    logging, rest = divergence.split(lambda branch: branch.caller in _LOGGING)
    if len(logging) != 1 or not rest or not all(branch.trainers for branch in divergence.branches):
        return None
    (branch,) = logging
    # Otherwise the rest may only be held up on their way to logging the same.
    if not divergence.blames_only(branch) and (
        divergence.guilty or any(b.called_by_user or b.under_rank_test for b in rest)
    ):
        return None
    theirs = {key for other in rest for state in other.trainers for key in state.synced_keys}
    keys = [key for key in branch.trainers[0].synced_keys if key not in theirs]
    if not keys:
        return None
    more = f" and {len(keys) - _MAX_NAMED} more" if len(keys) > _MAX_NAMED else ""
    logged = f"{', '.join(keys[:_MAX_NAMED])}{more}{branch.where}"
    summary = f"Only {branch.who} logged {logged}. Reducing that waits for every rank."
    return Cause(logging, summary, branch.caller.fix)


def lone_call(divergence: Divergence) -> Cause | None:
    """The guilty ranks made a call of their own, which is not just the next one that all would make."""
    if len(divergence.guilty) != 1 or (innocent := divergence.innocent) is None:
        return None
    (branch,) = divergence.guilty
    chosen = branch.under_rank_test and not innocent.under_rank_test
    new_forward = branch.caller is callers.DDP_FORWARD and branch.is_first_of_its_kind
    if not branch.name or not (branch.called_by_user or chosen or new_forward):
        return None
    verb = "called" if branch.called_by_user else "went into"
    summary = f"Only {branch.who} {verb} {branch.name}{_key(branch)}{branch.where}, which {branch.caller.effect}."
    advice = branch.caller.fix
    if not branch.under_rank_test and innocent.ranks[0].heartbeat.phase == TRAINING and not innocent.exhausted:
        advice += " If all ranks were meant to get here, these left the loop early or skipped a step."
    return Cause([branch], summary, advice)


def left_the_loop(divergence: Divergence) -> Cause | None:
    """The guilty ranks have finished, and the others have not."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or any(branch.site for branch in guilty):
        return None
    what = "finished" if all(branch.exhausted for branch in guilty) else "left the loop early"
    advice = "Have all ranks agree on when to stop (strategy.reduce_boolean_decision), and stop together."
    return Cause(guilty, _compare(guilty, what, innocent), advice)


_CAUSES: tuple[Callable[[Divergence], Cause | None], ...] = (
    signalled,
    two_threads,
    told_to_stop,
    callback_on_some,
    progress_bar,
    uneven_list_state,
    different_shapes,
    out_of_batches,
    skipped_backward,
    ended_epoch_early,
    logged_on_some,
    lone_call,
    left_the_loop,
)


def find(divergence: Divergence) -> Cause | None:
    """Return the first cause that applies."""
    return next((cause for rule in _CAUSES if (cause := rule(divergence))), None)


def _has_second_thread(branch: Branch) -> bool:
    """Whether these ranks have a thread that has called a collective, or that still could."""
    return any(
        view.heartbeat.other_threads or (view.evidence and any(site.second_thread for site in view.evidence.sites))
        for view in branch.ranks
    )


def _key(branch: Branch) -> str:
    return f" ({branch.logged_key!r})" if branch.logged_key else ""


def _who(branches: Sequence[Branch]) -> str:
    return name_ranks(view.rank for branch in branches for view in branch.ranks)


def _compare(guilty: Sequence[Branch], what: str, innocent: Branch) -> str:
    return (
        f"{sentence(_who(guilty))} {what} ({guilty[0].counts}), while {innocent.who} went on ({innocent.counts}) "
        f"to {innocent.doing}."
    )
