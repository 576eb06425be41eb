"""Hangs in the collectives that Lightning, torchmetrics and DDP call for the user, and in loops that ranks leave apart.

Each runs on three ranks. The scripts are made up, and the expected verdicts are model-labelled.
"""

import time

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from harness.gallery import ones
from harness.reported import (
    COUNTS,
    OWN_SAMPLER,
    TRAINER,
    VALIDATES,
    barrier,
    batches,
    computes_unless_empty,
    fault,
    fewer_validation_batches,
    gathers,
    logs_for_the_epoch,
    logs_validation_loss,
    marks,
    validating,
    with_batch_norm,
)
from harness.training import Module, make_model


def leaves(rank):
    return False if rank.strikes() else None


def saves_at_the_end(rank):
    rank.fabric.save("last.ckpt", {"model": rank.model})


def updates_on_some(rank):
    if rank.at(1):
        rank.metric = torchmetrics.MeanMetric()
    if rank.step and not rank.strikes():
        rank.metric.update(1.0)
    if rank.step:
        rank.metric.compute()


def with_a_metric(rank):
    module = validating(rank)
    module.rare = torchmetrics.MeanMetric()
    return module


def logs_a_metric_on_some(rank):
    rank.mark()
    if rank.rank in rank.guilty:
        rank.model.rare.update(1.0)
        rank.model.log("rare", rank.model.rare)


def gathers_an_empty_state(rank):
    metric = torchmetrics.classification.MulticlassAUROC(3)
    if rank.rank not in rank.guilty:
        metric.update(torch.eye(3), torch.arange(3))
    rank.mark()
    metric.compute()


def syncs_on_step(rank):
    if rank.strikes():
        torchmetrics.MeanMetric(dist_sync_on_step=True)(1.0)


def logs_more_keys(rank):
    rank.mark()
    rank.model.log_dict({f"loss_{name}": 1.0 for name in "abc"[: 3 if rank.rank == 1 else 2]}, sync_dist=True)


def logs_fewer_keys(rank):
    rank.mark()
    rank.model.log_dict({f"loss_{name}": 1.0 for name in "abc"[: 2 if rank.rank == 1 else 3]}, sync_dist=True)


def logs_unless_nan(rank):
    if not rank.strikes():
        rank.model.log("train_loss", rank.loss, sync_dist=True)


def stops_early_on_rank_0(rank):
    return {"callbacks": [EarlyStopping("val_auc", strict=False)]}


def logs_score_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.model.log("val_auc", 0.5, rank_zero_only=True)


def saves_at_its_own_pace(rank):
    saver = ModelCheckpoint(every_n_train_steps=3 if rank.rank == 1 else 4)
    return {"enable_checkpointing": True, "callbacks": [saver]}


def limits_time_on_rank_0(rank):
    return {"max_time": "00:01:00:00"} if rank.rank == 0 else {}


def trains_longer_on_rank_0(rank):
    return {"max_steps": 6 if rank.rank == 0 else 4}


def accumulates_on_rank_1(rank):
    return {"accumulate_grad_batches": 2 if rank.rank == 1 else 1}


def validates_less_on_rank_1(rank):
    return {"check_val_every_n_epoch": 2 if rank.rank == 1 else 1}


class Preparing(Module):
    def prepare_data(self):
        self.job.mark()
        self.trainer.strategy.barrier()


def preparing(rank):
    return Preparing(rank)


def meets_inside_rank_zero_first(rank):
    rank.mark()
    with rank.fabric.rank_zero_first():
        rank.fabric.barrier()


def wraps_on_rank_0(rank):
    rank.mark()
    if rank.fabric.is_global_zero:
        rank.fabric.setup_module(make_model())


def loads_if_it_finds_the_file(rank):
    rank.save()
    rank.mark()
    if rank.rank in rank.guilty:
        rank.fabric.load("model.ckpt", {"model": rank.model})


def tests_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        quiet = {"logger": False, "enable_progress_bar": False}
        L.Trainer(accelerator="cpu", devices=3, strategy="ddp", **quiet).test(Module(rank), verbose=False)


def prints_a_norm_on_rank_0(rank):
    if rank.at(4) and rank.fabric.is_global_zero:
        rank.mark()
        print(next(rank.model.parameters()).norm().full_tensor())


def gathers_state_on_rank_0(rank):
    master_process = rank.rank == 0
    rank.mark()
    if master_process:
        options = torch.distributed.checkpoint.state_dict.StateDictOptions(full_state_dict=True)
        get_model_state_dict(rank.model.module, options=options)
    rank.fabric.barrier()


def saves_shards_on_rank_0(rank):
    rank.mark()
    if rank.fabric.is_global_zero:
        dcp.save({"weights": torch.ones(4)}, checkpoint_id="shards")
    rank.fabric.barrier()


def reduces_for_the_log_on_rank_0(rank):
    if rank.at(4) and rank.fabric.is_global_zero:
        rank.mark()
        rank.fabric.all_reduce(rank.loss.detach())


def reduces_each_loss(rank):
    if rank.strikes():
        return False
    dist.all_reduce(ones(rank))


def gathers_a_smaller_shape(rank):
    rank.mark()
    rank.model.all_gather(ones(rank, (2 if rank.rank == 1 else 3, 2)))


def reduces_another_dtype(rank):
    if rank.at(4):
        rank.mark()
        dist.all_reduce(ones(rank, 64).to(torch.float64 if rank.rank == 1 else torch.float32))


def runs_the_model_twice(rank):
    if rank.strikes():
        rank.model(ones(rank, (2, 8)))


def with_default_bar(rank):
    return {"enable_progress_bar": True}


def gathers_a_larger_shape(rank):
    rank.mark()
    rank.model.all_gather(ones(rank, (5 if rank.rank == rank.world - 1 else 3, 2)))


def saves_its_best(rank):
    if rank.strikes(6):
        rank.fabric.save("best.ckpt", {"step": rank.step})


def validates_by_hand(rank):
    for _ in batches(2 if rank.strikes(6) else 4):
        rank.fabric.all_reduce(ones(rank))
    rank.fabric.barrier()


def gathers_if_verbose(rank):
    rank.verbose = rank.rank == 0
    rank.mark()
    if rank.verbose:
        rank.fabric.all_gather(ones(rank))
    rank.fabric.barrier()


def saves_after_fit_then_torchs_barrier(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.trainer.save_checkpoint("final.ckpt")
    dist.barrier()


def saves_after_fit_then_works(rank):
    if rank.trainer.is_global_zero:
        rank.trainer.save_checkpoint("final.ckpt")
        time.sleep(3)  # the others have gone by then
        rank.mark()
    rank.strategy.barrier()


def saves_after_fit_inside_try(rank):
    try:
        saves_after_fit_then_works(rank)
    except RuntimeError:
        dist.destroy_process_group()


def saves_after_fit_then_cleans_up(rank):
    saves_after_fit_then_torchs_barrier(rank)
    dist.destroy_process_group()


def saves_after_fit_then_tests(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.trainer.save_checkpoint("final.ckpt")
    rank.trainer.test(rank.model, verbose=False)


def reduces_after_fit_on_rank_1(rank):
    rank.mark()
    if rank.rank == 1:
        dist.all_reduce(ones(rank))
    dist.all_reduce(ones(rank))


def lbfgs(rank, parameters):
    """Rank 1 stops after fewer evaluations, as it would when its own loss has stopped falling."""
    return torch.optim.LBFGS(parameters, lr=0.01, max_iter=2 if rank.rank == 1 else 4, max_eval=9)


class WithLBFGS(Module):
    def configure_optimizers(self):
        return lbfgs(self.job, self.parameters())


class WithLineSearch(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), line_search_fn="strong_wolfe")


def with_lbfgs(rank):
    return WithLBFGS(rank)


def with_line_search(rank):
    return WithLineSearch(rank)


def searches_along_a_line(rank):
    optimizer = torch.optim.LBFGS(rank.model.parameters(), line_search_fn="strong_wolfe")
    optimizer = rank.fabric.setup_optimizers(optimizer)
    rank.mark()
    for (batch,) in rank.loader:

        def closure(batch=batch):
            optimizer.zero_grad()
            rank.fabric.backward(loss := rank.model(batch).pow(2).mean())
            return loss

        optimizer.step(closure)
    rank.fabric.barrier()


def case(culprits, line, says, /, never=COUNTS, **settings):
    return fault("diverged", culprits, line, says, "", never=never, **settings)


FSDP = {"kind": "fsdp2"}
DEFAULTS = {**VALIDATES, "trainer": {"enable_checkpointing": True, "enable_progress_bar": True}}
HIDDEN_CALLS = {
    "a break, then a save": case([1], None, ["loop at"], after=leaves, epoch_end=saves_at_the_end),
    "on_train_batch_start returns -1": case([1], None, ["returning -1"], after=leaves, **TRAINER),
    "a cached compute()": case([1], None, ["cached value"], after=updates_on_some),
    "a metric that one rank logs": case(
        [1], None, ["'rare'"], validation_step=logs_a_metric_on_some, **{**VALIDATES, "make_module": with_a_metric}
    ),
    "an empty cat state": case([1], None, ["compute()", "no update"], epoch_end=gathers_an_empty_state),
    "dist_sync_on_step": case([1], None, ["dist_sync_on_step"], after=syncs_on_step),
    "log_dict with one more key": case([1], None, ["'loss_c'"], step=logs_more_keys, **TRAINER),
    "log_dict with one key less": case([0, 2], None, ["'loss_c'"], validation_step=logs_fewer_keys, **VALIDATES),
    "a log skipped for a NaN": case([1], None, ["'train_loss'"], step=logs_unless_nan, **TRAINER),
    "EarlyStopping's key on rank 0": case(
        [0],
        None,
        ["EarlyStopping", "val_auc"],
        configure=stops_early_on_rank_0,
        validation_end=logs_score_on_rank_0,
        **VALIDATES,
    ),
    "checkpoints at different steps": case(
        [1], None, ["every_n_train_steps"], configure=saves_at_its_own_pace, start=marks, **TRAINER
    ),
    "max_time on rank 0": case([0], None, ["Timer"], configure=limits_time_on_rank_0, prepare=marks, **TRAINER),
    "max_steps differs": case([], None, ["max_steps"], configure=trains_longer_on_rank_0, start=marks, **TRAINER),
    "accumulation differs": case(
        [],
        None,
        ["accumulate_grad_batches is 1 on ranks 0, 2 and 2 on rank 1"],
        configure=accumulates_on_rank_1,
        start=marks,
        **TRAINER,
    ),
    "validation at different epochs": case(
        [],
        None,
        ["check_val_every_n_epoch"],
        configure=validates_less_on_rank_1,
        start=marks,
        validation_step=logs_validation_loss,
        **VALIDATES,
    ),
    "uneven validation with synced steps": case(
        [1],
        None,
        ["ran out"],
        never=[],
        validation_data=fewer_validation_batches,
        validation_step=gathers,
        **{**VALIDATES, "trainer": OWN_SAMPLER},
    ),
    "a barrier in prepare_data": case(
        [0], "barrier", ["prepare_data"], make_module=preparing, guarded="strategy", **TRAINER
    ),
    "a barrier in rank_zero_first": case([0], "barrier", ["rank_zero_first"], start=meets_inside_rank_zero_first),
    "setup_module on rank 0": case([0], "setup_module", ["constructor"], start=wraps_on_rank_0),
    "a load where the file is": case([1], "load", ["fabric.load()"], start=loads_if_it_finds_the_file),
    "test on rank 0": case(
        [0], "test(", ["the start of a Trainer call", "devices=1"], epoch_end=tests_on_rank_0, **TRAINER
    ),
    "a sharded norm on rank 0": case([0], "norm", ["full_tensor"], after=prints_a_norm_on_rank_0, **FSDP),
    "get_model_state_dict on rank 0": case([0], "get_model", ["state_dict"], epoch_end=gathers_state_on_rank_0, **FSDP),
    "dcp.save on rank 0": case([0], "dcp.save", ["dcp.save()"], epoch_end=saves_shards_on_rank_0),
    "all_reduce for the log on rank 0": case([0], "all_reduce", ["all_reduce"], after=reduces_for_the_log_on_rank_0),
    "a skipped step with a reduced loss": case([1], None, ["left out all_reduce()"], step=reduces_each_loss),
    "all_gather of a smaller shape": case([1], None, ["[3, 2]"], epoch_end=gathers_a_smaller_shape, **TRAINER),
    "all_reduce of another dtype": case([1], None, ["double[64] on rank 1", "dtype"], after=reduces_another_dtype),
    "extra forward on a value": case(
        [1], None, ["forward", "buffers"], make_module=with_batch_norm, after=runs_the_model_twice
    ),
    "default bar and a log at the epoch's end": case(
        [0], None, ["progress bar"], configure=with_default_bar, step=logs_for_the_epoch, epoch_end=gathers, **TRAINER
    ),
    "a larger shape, so that gloo aborts rank 0": case(
        [2], "all_gather", ["[3, 2] on ranks 0-1", "[5, 2] on rank 2"], epoch_end=gathers_a_larger_shape, **TRAINER
    ),
    "different shapes on two ranks": case(
        [], "all_gather", ["[3, 2] on rank 0", "[5, 2] on rank 1"], epoch_end=gathers_a_larger_shape, world=2, **TRAINER
    ),
    "a save of its own best, between epochs": case(
        [1], "fabric.save", ["Only rank 1 called fabric.save()"], epoch_end=saves_its_best, epochs=2
    ),
    "a save of its own best, under FSDP": case(
        [1], "fabric.save", ["Only rank 1 called fabric.save()"], epoch_end=saves_its_best, epochs=2, **FSDP
    ),
    "uneven validation by hand": case([1], None, ["ran out of batches"], never=[], epoch_end=validates_by_hand),
    "a flag that holds a test of the rank": case([0], "all_gather", ["Only rank 0"], epoch_end=gathers_if_verbose),
    "-1, then a barrier at the epoch's end": case(
        [1], None, ["returning -1"], after=leaves, epoch_end=barrier, **TRAINER
    ),
    "EarlyStopping's key on rank 0, beside checkpoints": case(
        [0],
        None,
        ["EarlyStopping", "'val_auc'"],
        configure=stops_early_on_rank_0,
        validation_end=logs_score_on_rank_0,
        **DEFAULTS,
    ),
    "one key less, in the sanity check": case(
        [0, 2], None, ["logged 'loss_c'"], validation_step=logs_fewer_keys, **DEFAULTS
    ),
    "a compute() left out before a checkpoint": case(
        [1], None, ["left out a metric's compute()"], validation_end=computes_unless_empty, **{**DEFAULTS, "epochs": 3}
    ),
    "a synced validation at different epochs": case(
        [],
        None,
        ["check_val_every_n_epoch", "Make that the same"],
        configure=validates_less_on_rank_1,
        start=marks,
        validation_step=logs_validation_loss,
        **DEFAULTS,
    ),
    "a save after fit, then torch's barrier": case(
        [0], "save_checkpoint", ["Only rank 0"], end=saves_after_fit_then_torchs_barrier, world=2, **TRAINER
    ),
    "a save after fit, then a clean-up": case(
        [0], "save_checkpoint", ["Only rank 0"], end=saves_after_fit_then_cleans_up, **TRAINER
    ),
    "a save after fit, then a test": case(
        [0], "save_checkpoint", ["Only rank 0"], end=saves_after_fit_then_tests, **TRAINER
    ),
    "one more all_reduce after fit": case(
        [1], "all_reduce", ["reduces_after_fit_on_rank_1"], end=reduces_after_fit_on_rank_1, **TRAINER
    ),
    "LBFGS stops sooner on one rank": case([], None, ["closure again"], make_module=with_lbfgs, start=marks, **TRAINER),
    "a line search in a Trainer": case(
        [], None, ["closure again"], make_module=with_line_search, start=marks, **TRAINER
    ),
    "a line search in Fabric": case([], None, ["closure again"], start=searches_along_a_line),
    "a save after fit, then work, then a barrier": case(
        [0], "save_checkpoint", ["trainer.save_checkpoint()"], end=saves_after_fit_then_works, world=2, **TRAINER
    ),
}
