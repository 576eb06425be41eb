"""Find the cause of a divergence where the evidence shows it outright. Each function returns one, or ``None``.

``find`` tries them in turn. Where none applies, ``explain_divergence`` says only what each rank did.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import permutations, takewhile
from typing import NamedTuple

from lightning_collguard._internals.protocol.messages import FIRST_STEP, SIGNAL, TRAINING, RankView, Site
from lightning_collguard._internals.utils.text import counted, name_ranks, sentence
from lightning_collguard.diagnosis import callers
from lightning_collguard.diagnosis.branches import LOADER_LENGTH, MAX_NAMED, Branch, Divergence
from lightning_collguard.diagnosis.operations import can_pair, label
from lightning_collguard.diagnosis.wait_graph import wait_of

_LOGGING = (callers.SYNCED_LOG, callers.LOGGED_METRIC)
_MONITORING = ("EarlyStopping", "ModelCheckpoint")
_IN_A_STEP = (callers.BACKWARD, callers.DDP_FORWARD, callers.SHARDED_FORWARD)
_TRAINING_BATCHES = f"{LOADER_LENGTH} training batches"
_AGREE_TO_STOP = "Have all ranks agree on when to stop (strategy.reduce_boolean_decision), and stop together."
_SAME_BATCHES = (
    "Give every rank the same number of batches: seed any split or filter alike on all ranks, and pad or trim the data "
    "(DistributedSampler, limit_train_batches, limit_val_batches)."
)
_SHORT_LOADER = (
    "Make the loader yield as many batches as its len() says. Look for a dataset that drops samples, and for a "
    "StopIteration that escapes from __getitem__ or a transform, which ends the epoch with no error."
)
_KEEP_BACKWARD = (
    "Run backward through the model on every rank in every step. To drop a batch, multiply its loss by 0, "
    "or have all ranks agree to skip it (strategy.reduce_boolean_decision)."
)
_USE_ALL_PARAMETERS = (
    "Use every parameter in every rank's loss, if need be multiplied by 0, or pass find_unused_parameters=True to DDP."
)
_NEUTRAL_VALUE = (
    "Make that call on every rank or on none. Pass a neutral value, such as 0 in a sum, on a rank that has no value, "
    "or agree on the decision first (strategy.reduce_boolean_decision)."
)


class Cause(NamedTuple):
    """Why the ranks parted, and the fix."""

    guilty: Sequence[Branch]
    summary: str
    advice: str
    earlier_call: Site | None = None
    """The report leads with this call of the guilty ranks, and not with the one that hangs."""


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
        "Lightning does not pass that flag to the other ranks. On every rank, set "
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


def monitored_on_some(divergence: Divergence) -> Cause | None:
    """A callback acts on the ranks that have logged the key that it monitors, and passes over the others."""
    if len(divergence.branches) != 2 or not all(branch.trainers for branch in divergence.branches):
        return None
    for acting, other in permutations(divergence.branches):
        keys = [key for key in other.trainers[0].missing_monitors if key not in acting.trainers[0].missing_monitors]
        if keys and acting.name in _MONITORING and (other.name in _MONITORING or _is_past(other, acting)):
            summary = (
                f"Only {acting.who} logged the monitored key {keys[0]!r}, and so went into {acting.name}, "
                "which waits for every rank."
            )
            advice = "Log that key on every rank, with sync_dist=True and without rank_zero_only."
            return Cause([acting], summary, advice)
    return None


def inside_one_rank_block(divergence: Divergence) -> Cause | None:
    """Some ranks called a collective in a block that the others wait outside of, until those ranks are through."""
    outside, inside = divergence.split(lambda branch: branch.caller in (callers.PREPARE_DATA, callers.RANK_ZERO_FIRST))
    if len(outside) != 1 or len(inside) != 1 or not (site := inside[0].site) or not (waiting := outside[0].site):
        return None
    caller = outside[0].caller
    if caller is callers.PREPARE_DATA and any(frame.endswith(" in prepare_data") for frame in site.frames):
        block = "prepare_data(), which Lightning runs on one rank of a host while the others wait"
    elif waiting.frames and waiting.frames[0] in site.blocks:
        block = f"{caller.name}, where {outside[0].who} cannot be at the same time"
    else:
        return None
    return Cause(inside, f"{sentence(inside[0].who)} called {inside[0].doing}, inside {block}.", caller.fix)


def different_setup(divergence: Divergence) -> Cause | None:
    """The ranks parted in the routine of their loops, and were set up to run those differently."""
    differences = {name: text for name, text in divergence.different_settings().items() if LOADER_LENGTH not in name}
    if not differences or any(branch.from_own_line or branch.under_rank_test for branch in divergence.branches):
        return None
    settings = "; ".join(list(differences.values())[:MAX_NAMED])
    calls = "; ".join(f"{branch.who}: {branch.doing}" for branch in divergence.branches[:MAX_NAMED])
    advice = (
        "Make that the same on every rank, "
        "and do not compute these settings from the rank's number or from its own data."
    )
    # Nothing says which value was meant, so ranks are named only if they both left the path and are the odd ones out.
    guilty = divergence.guilty if list(divergence.guilty) == divergence.outliers() else ()
    return Cause(guilty, f"The ranks' set-up differs: {settings}. {sentence(calls)}.", advice)


def uneven_closure_calls(divergence: Divergence) -> Cause | None:
    """An optimizer is calling its closure again on some ranks, and the others are at another point of their step."""
    sites = [branch.site for branch in divergence.branches if branch.site]
    if len(divergence.branches) < 2 or (len(sites) > 1 and len({site.in_optimizer for site in sites}) == 1):
        return None
    if any(branch.under_rank_test for branch in divergence.branches):
        return None
    again = [branch for branch in divergence.branches if _is_calling_closure_again(branch)]
    strays = [b for b in divergence.branches if b.from_own_line and b.site and b.site.in_optimizer and not b.is_repeat]
    if not again or [branch for branch in strays if branch not in again] or (site := again[0].site) is None:
        return None
    other = divergence.others(again[0])[0]
    ours, theirs = site.in_optimizer[0], f"it had finished its step, and the next collective was {other.doing}"
    for one, two in zip(site.in_optimizer, other.site.in_optimizer if other.site else (), strict=False):
        if one != two:
            ours, theirs = one, f"it called the closure from {_short(two)}"
            break
    summary = (
        f"The optimizer called its closure unevenly, and each call waits for every rank. On {again[0].who} it called "
        f"the closure again, from {_short(ours)}, and got to {again[0].call}. On {other.who} {theirs}."
    )
    advice = (
        "An optimizer such as LBFGS decides from the loss and its settings how often to call the closure. "
        f"{callers.SAME_LOSS} "
        "Give the optimizer the same settings on every rank."
    )
    if "lbfgs" not in ours:  # this optimizer may always call its closure twice
        advice += " If all ranks do call the closure equally often, make each call run backward on every rank."
    return Cause((), summary, advice)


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


def cut_epoch_short(divergence: Divergence) -> Cause | None:
    """Some ranks ended an epoch in which the others have batches left, although their loaders are equally long."""
    if len(divergence.branches) != 2 or not all(branch.trainers for branch in divergence.branches):
        return None
    behind, ahead = sorted(divergence.branches, key=lambda branch: (branch.epoch, branch.steps))
    length = behind.setup.get(_TRAINING_BATCHES)
    if length is None or length != ahead.setup.get(_TRAINING_BATCHES) or behind.under_rank_test:
        return None
    # After a stray call, or where the host runs ahead of a GPU, the counts are not those of the point of parting.
    if divergence.earlier or ahead.caller in _IN_A_STEP or (behind.called_by_user and not behind.is_repeat):
        return None
    ended = ahead.epoch > behind.epoch or (ahead.exhausted and ahead.steps > behind.steps)
    if not ended or behind.site is None or any(state.last_batch for state in behind.trainers):
        return None
    summary = (
        f"{sentence(ahead.who)} ended epoch {behind.epoch} before the last of its {length} batches, while {behind.who} "
        f"went on to {behind.doing}."
    )
    advice = (
        "An epoch ends early if the loader yields fewer batches than its len(), "
        "or by returning -1 from on_train_batch_start. "
        f"{_AGREE_TO_STOP}"
    )
    return Cause([ahead], summary, advice)


def ended_epoch_early(divergence: Divergence) -> Cause | None:
    """Some ranks began the next epoch while the others, after as many steps, still had batches in this one."""
    if len(divergence.branches) != 2 or not all(branch.trainers for branch in divergence.branches):
        return None
    behind, ahead = sorted(divergence.branches, key=lambda branch: branch.epoch)
    if behind.epoch == ahead.epoch or ahead.site is None or not ahead.site.by_trainer:
        return None
    if behind.under_rank_test or behind.exhausted or ahead.steps > behind.steps:
        return None
    summary = (
        f"{sentence(ahead.who)} ran out of batches or ended an epoch early: at step {behind.step}, {ahead.who} had got "
        f"to epoch {ahead.epoch}, and {behind.who} to epoch {behind.epoch}. So {ahead.doing} met {behind.doing}."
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
    sizes = "; ".join(f"{b.site.shape} on {b.who}" for b in divergence.branches[:MAX_NAMED] if b.site)
    summary = f"The ranks passed different sizes to {first.call if sites[0].key else label(sites[0].op)}: {sizes}."
    if first.caller in (callers.METRIC, callers.LOGGED_METRIC):
        advice = (
            "Update the metric on every rank before it is computed, with tensors of one dtype and as many dimensions. "
            "A rank that has had no update sends an empty state, of another shape."
        )
    elif first.caller is callers.SYNCED_LOG:
        advice = "Log the same keys in the same order on every rank, each with one dtype."
    elif first.caller is callers.DDP_FORWARD:
        advice = "Keep the model's buffers the same size on every rank, or pass broadcast_buffers=False."
    elif not first.called_by_user:
        return Cause(divergence.guilty, summary, "Run the same modules, in the same order, on every rank.")
    elif len({site.shape.partition("[")[2] for site in sites}) == 1:
        advice = "Cast the tensor to one dtype on every rank."
    elif label(sites[0].op) == "all_gather":
        advice = "Pad the tensors to one shape, or exchange them with torch.distributed.all_gather_object."
    else:
        advice = (
            "Pass a tensor of one shape on every rank, also on those that only receive. "
            "If those do not know the shape, broadcast it first."
        )
    if first.from_own_line and _takes_several_shapes(divergence):
        summary += " That line has passed each of these sizes before, so some ranks may instead have left out a call."
        advice = f"If a call was left out: {_NEUTRAL_VALUE} If the sizes differ: {advice}"
    return Cause(divergence.guilty or divergence.outliers(), summary, advice)


def different_modules(divergence: Divergence) -> Cause | None:
    """All ranks are gathering parameters for a forward, and not those of the same module."""
    branches = divergence.branches
    if len(branches) < 2 or any(branch.caller is not callers.SHARDED_FORWARD for branch in branches):
        return None
    if len({(branch.steps, branch.batches) for branch in branches}) > 1:
        return None
    calls = "; ".join(f"{branch.who}{branch.where}" for branch in branches[:MAX_NAMED])
    summary = f"The ranks ran different modules of the sharded model, each of which gathers from every rank: {calls}."
    return Cause(divergence.guilty, summary, callers.SHARDED_FORWARD.fix)


def out_of_batches(divergence: Divergence) -> Cause | None:
    """The guilty ranks are at the end of their data, and the others have more."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or innocent.site is None or any(b.under_rank_test or not b.exhausted for b in guilty):
        return None
    if not all(_has_more_batches(innocent, branch) for branch in guilty):
        return None
    stage = innocent.ranks[0].heartbeat.phase
    where = f" in {stage}" if stage in ("validation", "test", "predict") else ""
    summary = _compare(guilty, f"ran out of batches{where}", innocent)
    length = innocent.setup.get(_TRAINING_BATCHES)
    in_training = stage in (TRAINING, FIRST_STEP) and not innocent.exhausted
    if length and in_training and all(branch.setup.get(_TRAINING_BATCHES) == length for branch in guilty):
        summary += f" Every rank's loader has a len() of {length}, so the data ended before that."
        return Cause(guilty, summary, _SHORT_LOADER)
    return Cause(guilty, summary, _SAME_BATCHES)


def skipped_backward(divergence: Divergence) -> Cause | None:
    """The others are reducing gradients, and the guilty ranks have gone past that."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or innocent.caller is not callers.BACKWARD or any(b.under_rank_test for b in guilty):
        return None
    for branch in guilty:
        at_the_end = branch.exhausted and not innocent.exhausted
        if not (at_the_end or branch.batches > innocent.batches or branch.steps > innocent.steps):
            return None
    what = "skipped a backward pass, or left some parameters without a gradient"
    unused = _USE_ALL_PARAMETERS
    if innocent.setup.get("find_unused_parameters") == "True":
        unused = "Use every output of the model in every rank's loss, if need be multiplied by 0."
    elif any(site.routine == callers.SHARDED_FORWARD.name for site in innocent.before):
        unused = "Use every module's output in every rank's loss, if need be multiplied by 0."
    advice = f"If backward was skipped: {_KEEP_BACKWARD} If parameters were unused: {unused}"
    return Cause(guilty, _compare(guilty, what, innocent), advice)


def logged_on_some(divergence: Divergence) -> Cause | None:
    """Some ranks are reducing logged values, and have logged keys that the others have not."""
    logging, rest = divergence.split(lambda branch: branch.caller in _LOGGING)
    if len(logging) != 1 or not rest or not all(branch.trainers for branch in divergence.branches):
        return None
    (branch,) = logging
    theirs = {key for other in rest for state in other.trainers for key in state.synced_keys}
    keys = [key for key in branch.trainers[0].synced_keys if key not in theirs]
    if not keys:
        return None
    # The rest may only be held up on their way to logging the same, unless they have been through that hook.
    hooks = {key.rpartition(" in ")[2] for key in theirs}
    through = keys[0].rpartition(" in ")[2] in hooks and not any(other.from_own_line for other in rest)
    if not (through or divergence.blames_only(branch) or all(_is_past(other, branch) for other in rest)):
        return None
    more = f" and {len(keys) - MAX_NAMED} more" if len(keys) > MAX_NAMED else ""
    logged = f"{', '.join(keys[:MAX_NAMED])}{more}{branch.where}"
    summary = f"Only {branch.who} logged {logged}. Reducing a logged value waits for every rank."
    return Cause(logging, summary, branch.caller.fix)


def left_a_loop(divergence: Divergence) -> Cause | None:
    """Some ranks are at the first collective after a loop of the user's, and the others are still in that loop."""
    if len(divergence.branches) != 2 or any(branch.under_rank_test for branch in divergence.branches):
        return None
    for out, inside in permutations(divergence.branches):
        # A rank that has had all of the same batches did not leave early: it left out a collective on the way.
        same_data = out.exhausted and not inside.exhausted and out.batches == inside.batches
        if (loop := out.loop_left(inside)) and not same_data:
            summary = (
                f"{sentence(out.who)} left the loop at {loop} and went on to {out.doing}, "
                f"while {inside.who} stayed in it, and went on to {inside.doing}."
            )
            advice = (
                "Run that loop the same number of times on every rank: agree on when to leave it "
                "(strategy.reduce_boolean_decision), or let the ranks that are done go on with a dummy input."
            )
            return Cause([out], summary, advice)
    return None


def making_a_group(divergence: Divergence) -> Cause | None:
    """Some ranks wait in ``new_group``. The others may have made that very call, and got another group from it."""
    making, rest = divergence.split(lambda branch: branch.caller is callers.NEW_GROUP)
    if len(making) != 1 or not rest or any(branch.under_rank_test for branch in rest):
        return None
    summary = (
        f"{sentence(making[0].who)} waited in {making[0].doing}, while {_who(rest)} went on to {rest[0].doing}. "
        "torch pairs these calls by their order, so some ranks may have left out this one or an earlier one."
    )
    return Cause(divergence.guilty, summary, callers.NEW_GROUP.fix)


def skipped_call(divergence: Divergence) -> Cause | None:
    """Some ranks have gone past a call that all ranks made earlier, and that the others are in."""
    calling, rest = divergence.split(lambda branch: branch.called_by_user)
    if len(calling) != 1 or not rest or any(branch.under_rank_test for branch in rest):
        return None
    (waiting,) = calling
    if waiting in divergence.guilty or not waiting.is_repeat:
        return None
    for branch in rest:
        at_the_end = branch.exhausted and not waiting.exhausted and branch.batches == waiting.batches
        if not at_the_end and not (branch.site and _is_past(branch, waiting)) and not branch.has_followed(waiting):
            return None
    summary = (
        f"{sentence(_who(rest))} left out {waiting.doing_with_key}, which {waiting.who} called, "
        f"and which {waiting.caller.effect}."
    )
    advice = _NEUTRAL_VALUE
    if waiting.caller is callers.METRIC:
        advice = "Call update() and compute() on every rank. With no new update, compute() returns its cached value."
    return Cause(divergence.guilty, summary, advice)


def extra_call_before_an_exit(divergence: Divergence) -> Cause | None:
    """Some ranks wait for others that have exited, and whose last call may have paired with an earlier one of theirs.

    The calls of a rank that has exited cannot be read, so nothing shows that it left out the call that hangs.
    """
    if len(divergence.branches) != 2 or len(divergence.guilty) != 1 or (gone := divergence.innocent) is None:
        return None
    (branch,) = divergence.guilty
    if gone.site or gone.has_history or not branch.site or not branch.from_own_line or branch.under_rank_test:
        return None
    # A call from before a training step would have put the gradients out of step, and shown there.
    recent = list(takewhile(lambda site: site.via and not site.by_trainer, reversed(branch.before)))
    stray = next((site for site in recent if site.conditional), None)
    exited = f"{sentence(gone.who)} had exited by the time that {branch.who} got to {branch.doing}."
    if stray is not None:
        earlier = Branch(branch.ranks, stray)
        summary = (
            f"Only {branch.who} called {earlier.doing}, which {earlier.caller.effect}. Unless {gone.who} made a call "
            f"in its place, it paired with a later one. {exited}"
        )
        advice = (
            f"{earlier.caller.fix} If the other ranks did make a call in its place, have them call {branch.name} too."
        )
        return Cause([branch], summary, advice, stray)
    if not recent or not can_pair([recent[0], branch.site]):
        return None
    summary = (
        f"{exited} Either only {branch.who} made that call, or an earlier call of {branch.who} was the extra one, "
        f"such as {Branch(branch.ranks, recent[0]).doing}."
    )
    return Cause([branch], summary, "Make each of those calls on all ranks, or on none.")


def lone_call(divergence: Divergence) -> Cause | None:
    """The guilty ranks made a call of their own, which is not just the next one that all would make."""
    if len(divergence.guilty) != 1 or (innocent := divergence.innocent) is None:
        return None
    (branch,) = divergence.guilty
    chosen = branch.under_rank_test and not innocent.under_rank_test
    new_forward = branch.caller in (callers.DDP_FORWARD, callers.SHARDED_FORWARD) and branch.is_first_of_its_kind
    if not branch.site or not branch.name or not (branch.called_by_user or chosen or new_forward):
        return None
    verb = "called" if branch.called_by_user else "went into"
    summary = f"Only {branch.who} {verb} {branch.name}{_key(branch)}{branch.where}, which {branch.caller.effect}."
    advice = branch.caller.fix
    if not chosen and not branch.exhausted and innocent.site and set(innocent.site.blocks) - set(branch.site.blocks):
        advice += f" If all ranks were meant to get here, then {branch.who} left the loop early."
    return Cause([branch], summary, advice)


def left_the_loop(divergence: Divergence) -> Cause | None:
    """The guilty ranks have finished, and the others have not."""
    guilty, innocent = divergence.guilty, divergence.innocent
    if innocent is None or any(branch.site for branch in guilty):
        return None
    what = "finished" if all(branch.exhausted for branch in guilty) else "left the loop early"
    return Cause(guilty, _compare(guilty, what, innocent), _AGREE_TO_STOP)


def different_groups(divergence: Divergence) -> Cause | None:
    """Nobody is to blame, and the ranks wait for each other on different process groups."""
    by_group: dict[str, list[RankView]] = defaultdict(list)
    for view in (view for branch in divergence.branches for view in branch.ranks):
        if view.wait is None or view.wait.seq is None:
            return None
        by_group[view.wait.group].append(view)
    if len(by_group) < 2 or divergence.guilty or divergence.earlier:
        return None
    waits = []
    for group, views in list(by_group.items())[:MAX_NAMED]:
        where = "".join(f" at {frame}" for frame in views[0].heartbeat.frames[:1])
        who = name_ranks(view.rank for view in views)
        waits.append(f"{who} in {label(wait_of(views[0]).op)} on group {group!r}{where}")
    summary = f"The ranks wait for each other on different process groups: {'; '.join(waits)}."
    return Cause((), summary, "Make every rank call the same collectives, and use its groups in the same order.")


_CAUSES: tuple[Callable[[Divergence], Cause | None], ...] = (
    signalled,
    two_threads,
    told_to_stop,
    callback_on_some,
    monitored_on_some,
    inside_one_rank_block,
    uneven_closure_calls,
    progress_bar,
    uneven_list_state,
    different_shapes,
    different_setup,
    cut_epoch_short,
    out_of_batches,
    skipped_backward,
    ended_epoch_early,
    logged_on_some,
    left_a_loop,
    different_modules,
    making_a_group,
    skipped_call,
    extra_call_before_an_exit,
    lone_call,
    left_the_loop,
    different_groups,
)


def find(divergence: Divergence) -> Cause | None:
    """Return the first cause that applies."""
    return next((cause for rule in _CAUSES if (cause := rule(divergence))), None)


def _has_more_batches(branch: Branch, exhausted: Branch) -> bool:
    """Return whether ``branch`` has batches left in the pass over the data that ``exhausted`` has got to the end of."""
    if branch.epoch > exhausted.epoch:
        return False
    if not branch.exhausted:
        if branch.trainers and branch.caller is callers.NEXT_BATCH:  # a Trainer may fetch only after that broadcast
            return True
        return branch.batches > exhausted.batches or not branch.batches  # only torch's loaders are counted
    # Both have ended a pass since their last step. So this is a validation, or else the first step of the next epoch.
    if branch.batches <= exhausted.batches or branch.caller is callers.BACKWARD:
        return False
    return bool(branch.trainers) or not exhausted.called_by_user or bool(exhausted.loop_left(branch))


def _is_past(branch: Branch, other: Branch) -> bool:
    """Return whether ``branch`` has surely gone beyond the point of the loop at which ``other`` is."""
    here, there = ((each.epoch, each.steps, each.batches) for each in (branch, other))
    in_same_step = branch.caller is callers.BACKWARD and other.ranks[0].heartbeat.phase in (TRAINING, FIRST_STEP)
    return here > there or (here == there and (in_same_step or branch.site is None))


def _is_calling_closure_again(branch: Branch) -> bool:
    """Return whether these ranks are in a closure that the optimizer has also called from an earlier line."""
    if branch.site is None or not branch.site.in_optimizer:
        return False
    path, line = _path_and_line(branch.site.in_optimizer[0])
    # A collective that is not in the closure, such as the optimizer's own, has no backward pass from that line.
    passes = [site for site in branch.before if site.in_optimizer and site.routine == callers.BACKWARD.name]
    places = {_path_and_line(site.in_optimizer[0]) for site in passes}
    in_closure = (path, line) in places or branch.caller in _IN_A_STEP or "lbfgs" in path
    return in_closure and any(other == path and first < line for other, first in places)


def _short(frame: str) -> str:
    """Return a frame without the folder in which its package is installed."""
    return frame.rpartition("-packages/")[2]


def _path_and_line(frame: str) -> tuple[str, int]:
    path, _, line = frame.rpartition(" in ")[0].rpartition(":")
    return path, int(line) if line.isdigit() else 0


def _takes_several_shapes(divergence: Divergence) -> bool:
    """Return whether every branch has passed all of these shapes from this line before, as a loop would."""
    calls = {(branch.site.key, branch.site.shape) for branch in divergence.branches if branch.site}
    return all(calls <= {(site.key, site.shape) for site in branch.before} for branch in divergence.branches)


def _has_second_thread(branch: Branch) -> bool:
    """Return whether these ranks have a thread that has called a collective, or that still could."""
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
