"""List the places where Lightning, torchmetrics and torch call a collective for the user, each with its usual fix.

A rank names its own calls with :func:`identify`. The leader gets only the name, and finds the rest with :func:`named`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_collguard._internals.protocol.messages import SIGNAL


@dataclass(frozen=True)
class Caller:
    """A caller is a place in a library that calls a collective on the user's behalf."""

    name: str
    """The name by which users know the place. In a message it follows "called", or "is in"."""
    frames: tuple[str, ...]
    """Regular expressions for the end of ``path:function``. Each must match a frame of the stack."""
    fix: str = "Call it on all ranks, or on none."
    """What to do when only some ranks get there."""
    effect: str = "waits for every rank"
    """The reason why the call needs the other ranks. In a message it follows "which"."""
    routine: bool = False
    """The call is part of every rank's training loop, even where the user's own line starts it."""
    deferred: bool = False
    """The user asked for it, even where the Trainer's loop starts it."""
    direct: bool = False
    """The place counts only where the user's own code calls it, and not where Lightning does."""


_RESULTS = r"logger_connector/result\.py:\w+"
_METRIC_SYNC = r"torchmetrics/metric\.py:sync"
_DDP = r"nn/parallel/distributed\.py"
_SAME_CALLBACKS = "Give every rank the same callbacks, with the same arguments, and no rank_zero_only on their hooks."
_SAME_VALUE = "Log the value that it monitors on every rank, with sync_dist=True."
_UNWRAPPED = "Run it on all ranks, or call the unwrapped model (model.module) on that rank."
_GATHER = "Call it on all ranks, and use the result only where you need it."
SAME_LOSS = (
    "Have the closure (in a Trainer, training_step) return the same loss on every rank: average a detached copy "
    "across the ranks, and return loss - loss.detach() + average."
)
"""This is the fix for an optimizer that decides by the loss. DDP averages only the gradients."""

PROGRESS_BAR = Caller(
    "the progress bar's reduction of logged values",
    (_RESULTS, r"callbacks/progress/\w+\.py:on_train_epoch_end"),
    "Move that call to on_validation_epoch_end or on_train_epoch_start, or read trainer.callback_metrics on all ranks "
    "just before it, so that every rank has done the reduction first.",
    deferred=True,
)
LOGGED_METRIC = Caller(
    "self.log() of a metric",
    (_RESULTS, _METRIC_SYNC),
    "Log it on all ranks, even those that have not updated it, or build the metric with sync_on_compute=False.",
    "gathers the metric's state from every rank",
    deferred=True,
)
SYNCED_LOG = Caller(
    "self.log(..., sync_dist=True)",
    (_RESULTS,),
    "Log it on all ranks, or pass rank_zero_only=True in place of sync_dist=True.",
    deferred=True,
)
METRIC = Caller(
    "a metric's compute()",
    (_METRIC_SYNC,),
    "Compute it on all ranks, or build the metric with sync_on_compute=False.",
    deferred=True,
)
BACKWARD = Caller("the reduction of gradients in backward", (r":_engine_run_backward",), routine=True)
DDP_FORWARD = Caller(
    "a forward of the DDP model",
    (rf"{_DDP}:_sync_buffers",),
    f"{_UNWRAPPED} With broadcast_buffers=False, a forward under no_grad() waits for nobody.",
    "broadcasts its buffers, such as BatchNorm's statistics",
    routine=True,
)
SHARDED_FORWARD = Caller(
    "a forward of the sharded model",
    (r"fsdp/.*\.py:_?(root_)?pre_forward",),
    "Run the same modules, in the same order and equally often, on all ranks, with a dummy input if need be.",
    "gathers its parameters",
    routine=True,
)
TRAINER_CALL = Caller(
    "the start of a Trainer call",
    (r"trainer/call\.py:_call_setup_hook|trainer/trainer\.py:__setup_profiler|checkpoint_connector\.py:resume_end",),
    "Call fit(), validate(), test() and predict() on all ranks. "
    "To run on one rank alone, make a separate Trainer with devices=1.",
    routine=True,
)
NEXT_BATCH = Caller(
    "the start of the next batch", (r"training_epoch_loop\.py:_broadcast_sigterm_tensor",), routine=True
)
PREPARE_DATA = Caller(
    "the end of prepare_data()",
    (r"connectors/data_connector\.py:prepare_data",),
    "Move that call to setup(), which runs on every rank.",
    routine=True,
)
RANK_ZERO_FIRST = Caller(
    "fabric.rank_zero_first()",
    (r"fabric/fabric\.py:rank_zero_first",),
    "Enter it on all ranks, and call no collective inside it, since the ranks run it one after another.",
)
ASYNC_SAVE = Caller(
    "dcp.async_save()",
    (r"distributed/checkpoint/_async_thread_executor\.py:\w+",),
    "Call it on all ranks, with a process_group of its own.",
)
NEW_GROUP = Caller(
    "new_group()",
    (r"distributed_c10d\.py:new_group",),
    "Every rank must make every group, in the same order, even those that are not members of it.",
)


def _callback(name: str, file: str, fix: str = "") -> Caller:
    return Caller(name, (rf"{file}\.py:\w+",), f"{_SAME_CALLBACKS} {fix}".strip(), routine=True)


def _logged_values(name: str) -> Caller:
    return Caller(
        f"trainer.{name}",
        (rf"trainer/trainer\.py:{name}",),
        "Read it on all ranks, outside any check such as `if trainer.is_global_zero`.",
        "first reduces the epoch's values that were logged with sync_dist=True",
        direct=True,
    )


# The first that matches wins, so a place comes before those that it calls.
CALLERS = (
    Caller(SIGNAL, (r"connectors/signal_connector\.py:\w+",), deferred=True),
    PROGRESS_BAR,
    *map(_logged_values, ("callback_metrics", "logged_metrics", "progress_bar_metrics")),
    LOGGED_METRIC,
    SYNCED_LOG,
    Caller(
        "a metric with dist_sync_on_step=True",
        (_METRIC_SYNC, r"torchmetrics/metric\.py:_forward_\w+_state_update"),
        "Call the metric on all ranks in every step, or call update(), which does not sync.",
        deferred=True,
    ),
    METRIC,
    _callback("ModelCheckpoint", "callbacks/model_checkpoint", _SAME_VALUE),
    _callback("EarlyStopping", "callbacks/early_stopping", _SAME_VALUE),
    _callback("Timer", "callbacks/timer", "Trainer(max_time=...) adds a Timer by itself."),
    _callback("SpikeDetection", "utilities/spike"),
    _callback("LearningRateFinder", "tuner/lr_finder"),
    _callback("BatchSizeFinder", "tuner/batch_size_scaling"),
    Caller("SaveConfigCallback", (r"lightning(/pytorch)?/cli\.py:setup",), _SAME_CALLBACKS, routine=True),
    Caller(
        "trainer.save_checkpoint()",
        (r"trainer/trainer\.py:save_checkpoint",),
        "Call it on all ranks; Lightning writes the file from rank 0 by itself.",
    ),
    Caller(
        "trainer.estimated_stepping_batches",
        (r"trainer/trainer\.py:estimated_stepping_batches",),
        "Read it on all ranks.",
        "sets up the training loader behind a barrier",
    ),
    TRAINER_CALL,
    Caller(
        "trainer.log_dir",
        (r"trainer/trainer\.py:log_dir",),
        "trainer.log_dir broadcasts the path from rank 0. Read it on all ranks, or use trainer.logger.log_dir.",
    ),
    NEXT_BATCH,
    Caller("the set-up of a loader", (r"loops/\w+_loop\.py:setup_data",), routine=True),
    PREPARE_DATA,
    Caller(
        "fabric.save()",
        (r"fabric/fabric\.py:save",),
        "Call it on all ranks; Fabric writes the file from rank 0 by itself.",
    ),
    Caller(
        "fabric.load()",
        (r"fabric/fabric\.py:load",),
        "Call it on all ranks. To load on one rank alone, use torch.load().",
    ),
    RANK_ZERO_FIRST,
    Caller(
        "DDP's constructor",
        (rf"{_DDP}:__init__",),
        "Call fabric.setup(), or wrap the model, on all ranks and in the same order.",
        "compares and broadcasts the parameters",
    ),
    DDP_FORWARD,
    Caller(
        "the DDP model's second training forward",
        (rf"{_DDP}:_pre_forward",),
        _UNWRAPPED,
        "agrees on the gradients' buckets",
        routine=True,
    ),
    BACKWARD,
    Caller(
        "a forward of SyncBatchNorm",
        (r"nn/modules/_functions\.py:forward",),
        "Run that module equally often on all ranks. In eval() mode it does not wait for other ranks.",
        "gathers every rank's statistics",
        routine=True,
    ),
    SHARDED_FORWARD,
    Caller("FSDP's clip_grad_norm_()", (r"fsdp/\w+\.py:clip_grad_norm_",), effect="adds up every shard's norm"),
    Caller("consolidate_state_dict()", (r"zero_redundancy_optimizer\.py:consolidate_state_dict",), _GATHER),
    Caller("ZeroRedundancyOptimizer's step", (r"zero_redundancy_optimizer\.py:step",), routine=True),
    ASYNC_SAVE,
    Caller(
        "dcp.save()",
        (r"distributed/checkpoint/state_dict_saver\.py:\w+",),
        "Call it on all ranks, or pass no_dist=True.",
    ),
    Caller(
        "dcp.load()",
        (r"distributed/checkpoint/state_dict_loader\.py:\w+",),
        "Call it on all ranks, or pass no_dist=True.",
    ),
    Caller("self.all_gather()", (r"core/module\.py:all_gather",), _GATHER),
    Caller("fabric.all_gather()", (r"fabric/fabric\.py:all_gather",), _GATHER),
    Caller("init_device_mesh()", (r"device_mesh\.py:init_device_mesh",), NEW_GROUP.fix),
    NEW_GROUP,
)
_BY_NAME = {caller.name: caller for caller in CALLERS}


def identify(frames: Sequence[str]) -> Caller | None:
    """Return the place that the ``frames`` between a collective and the user's code belong to, if it is known.

    Each frame is ``path:function``, innermost first.
    """
    for caller in CALLERS:
        searched = frames[-1:] if caller.direct else frames
        if all(any(re.search(f"(?:{pattern})$", frame) for frame in searched) for pattern in caller.frames):
            return caller
    return None


def named(name: str) -> Caller:
    """Return the place of that name. One that is not in the table gets the advice that its name suggests."""
    if name in _BY_NAME:
        return _BY_NAME[name]
    if "full_" in name:
        return Caller(name, (), "Gather on all ranks, and use the result only where you need it.")
    if "state_dict" in name:
        return Caller(name, (), f"The state_dict() of a sharded model gathers from every rank. {_GATHER}")
    return Caller(name, ())
