"""Hangs that are rebuilt from public bug reports, on three ranks, each with the cause that its verdict must give.

Only the mistake is taken from a report: the scripts are new, and the expected verdicts are model-labelled.
"""

import time
from dataclasses import replace

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from harness.gallery import Fault, ones
from harness.training import Module


class Validating(Module):
    """Adds the hooks ``validation_data``, ``validation_step`` and ``validation_end``."""

    def val_dataloader(self):
        return self.job.call("validation_data") or batches(6)

    def validation_step(self, batch, index):
        self.job.loss = self.net(batch[0]).mean()
        self.job.call("validation_step")

    def on_validation_epoch_end(self):
        self.job.call("validation_end")


def validating(rank):
    return Validating(rank)


def batches(count):
    return DataLoader(TensorDataset(torch.ones(2 * count, 8)), batch_size=2)


def with_batch_norm(rank):
    return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))


def with_progress_bar(rank):
    return {"enable_progress_bar": True, "callbacks": [TQDMProgressBar()]}


def marks(rank):
    rank.mark()


def barrier(rank):
    rank.strategy.barrier()


def logs_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.model.log("val_auc", 0.5, sync_dist=True)


class Detections(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("boxes", default=[], dist_reduce_fx=None)

    def update(self, boxes):
        self.boxes.append(boxes)

    def compute(self):
        return torch.tensor(float(len(self.boxes)))


def computes_uneven_lists(rank):
    metric = Detections()
    for _ in range(3 if rank.rank == 1 else 2):
        metric.update(ones(rank, 4))
    rank.mark()
    metric.compute()


def samples_on_rank_0(rank):
    if rank.at(4) and rank.fabric.is_global_zero:
        rank.mark()
        with torch.no_grad():
            rank.model(ones(rank, (2, 8)))
    rank.fabric.barrier()


def gathers_uneven_shapes(rank):
    rank.mark()
    rank.model.all_gather(ones(rank, (5 if rank.rank == 1 else 3, 2)))


def saves_in_a_thread(rank):
    if rank.at(4):
        rank.mark()
        saving = dcp.async_save({"weights": torch.ones(4)}, checkpoint_id="async")
        time.sleep(0.5 if rank.rank == 0 else 0)  # so rank 0's thread gets to the group first, and the others' last
        rank.fabric.barrier()
        saving.result()


def logs_for_the_epoch(rank):
    rank.model.log("train_loss", rank.loss, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)


def gathers(rank):
    rank.mark()
    rank.model.all_gather(ones(rank))


def computes_a_metric(rank):
    metric = torchmetrics.MeanMetric().to(rank.device)
    metric.update(1.0)
    rank.mark()
    metric.compute()


def gathers_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.model.all_gather(ones(rank))


def logs_validation_loss(rank):
    rank.model.log("val_loss", rank.loss, sync_dist=True)


def reads_metrics_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        print(rank.trainer.callback_metrics)
    rank.strategy.barrier()


def stops_on_rank_0(rank):
    if rank.at(4, 0):
        rank.mark()
        rank.trainer.should_stop = True
    rank.strategy.barrier()


def stops_on_its_own_score(rank):
    rank.mark()
    rank.trainer.should_stop = rank.rank == 1


class SavesConfig(L.Callback):
    def __init__(self, rank):
        self.mark = rank.mark

    def on_fit_start(self, trainer, module):
        self.mark()
        self.save(trainer)

    @rank_zero_only
    def save(self, trainer):
        print(trainer.log_dir)


def with_config_saver(rank):
    return {"callbacks": [SavesConfig(rank)]}


def checkpoints_on_rank_0(rank):
    return {"enable_checkpointing": rank.rank == 0}


def with_monitor(rank):
    return {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(monitor="val_auc")]}


def logs_monitor_on_rank_0(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.model.log("val_auc", 0.5, rank_zero_only=True)


def returns_none(rank):
    return False if rank.strikes() else None


def returns_a_fresh_zero(rank):
    if rank.strikes():
        rank.loss = torch.zeros((), device=rank.device, requires_grad=True)


def fewer_validation_batches(rank):
    return batches(2 if rank.rank == 1 else 4)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter([(torch.ones(8),)] * self.length)


def shorter_stream(rank):
    return DataLoader(Stream(10 if rank.rank == 1 else 20), batch_size=2)


def marks_step_4(rank):
    rank.strikes()


def logs_a_key_by_class(rank):
    rank.mark()
    rank.model.log("val_loss", rank.loss, sync_dist=True)
    if rank.rank in rank.guilty:
        rank.model.log("val_loss_rare_class", rank.loss, sync_dist=True)


def unseeded_split(rank):
    return batches(7 if rank.rank == 1 else 5)


def returns_before_the_barrier(rank):
    rank.mark()
    if rank.fabric.global_rank == 0:
        return
    rank.fabric.barrier()


def saves_then_all_meet(rank):
    rank.mark()
    if rank.fabric.global_rank == 0:
        rank.fabric.save("state.ckpt", {"step": rank.step})
    rank.fabric.barrier()


def validates_on_rank_0(rank):
    rank.mark()
    score = None
    if rank.fabric.is_global_zero:
        with torch.no_grad():
            score = rank.model.eval()(ones(rank, (2, 8))).mean().item()
    rank.fabric.broadcast(score)


def consolidates_on_rank_0(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow, and it warns

    optimizer = ZeroRedundancyOptimizer(rank.model.parameters(), torch.optim.SGD, lr=0.1)
    rank.mark()
    if rank.fabric.is_global_zero:
        optimizer.consolidate_state_dict()
    rank.fabric.barrier()


def skips_a_batch_that_does_not_fit(rank):
    try:
        if rank.strikes():
            raise torch.OutOfMemoryError("CUDA out of memory")
    except torch.OutOfMemoryError:
        return False


def makes_only_its_own_group(rank):
    if rank.at(4):
        rank.mark()
        if rank.rank < 2:
            dist.new_group([0, 1])
        rank.fabric.barrier()
        dist.new_group([0, 1, 2])


class Multimodal(torch.nn.Sequential):
    """Runs its first layer only while ``has_image`` is set."""

    has_image = True

    def forward(self, inputs):
        if self.has_image:
            inputs = self[0](inputs)
        return self[-1](inputs)


def multimodal(rank):
    rank.net = Multimodal(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    return rank.net


def gets_no_image(rank):
    rank.net.has_image = not rank.strikes()


def generates_then_scores(rank):
    if rank.at(4):
        rank.mark()
        with torch.no_grad():
            for _ in range(2 if rank.strikes() else 4):
                rank.model(ones(rank, (2, 8)))
            rank.model(ones(rank, (2, 8)))


def breaks_on_its_own_clock(rank):
    for index in range(8):
        rank.fabric.all_reduce(ones(rank))
        if index == 4 and rank.strikes(6):
            break
    rank.fabric.broadcast("done")


def computes_unless_empty(rank):
    metric = torchmetrics.MeanMetric()
    found_objects = not rank.strikes(12)
    if found_objects:
        metric.update(1.0)
        metric.compute()


def builds_a_cache_that_the_others_find(rank):
    cached = rank.rank != 0
    rank.mark()
    if not cached:
        rank.fabric.barrier()


def runs_out_of_patience(rank):
    for _ in range(3):
        loss = rank.model(ones(rank, (2, 8))).sum()
        rank.fabric.backward(loss)
        if rank.strikes(6):
            break
    rank.fabric.save("last.ckpt", {"model": rank.model})


def saves_after_fit_then_all_meet(rank):
    rank.mark()
    if rank.trainer.is_global_zero:
        rank.trainer.save_checkpoint("final.ckpt")
    rank.strategy.barrier("finalize")


def saves_on_a_loss_that_only_rank_0_has(rank):
    loss = ones(rank)
    dist.reduce(loss, 0)
    rank.mark()
    if loss.item() > 2:
        rank.fabric.save("best.ckpt", {"model": rank.model})


def broadcasts_samples_of_unknown_size(rank):
    if rank.at(4):
        rank.mark()
        samples = ones(rank, (7 if rank.rank == 1 else 4, 8))
        for source in range(rank.world):
            dist.broadcast(samples if source == rank.rank else torch.empty_like(samples), source)


def skips_a_short_micro_batch(rank):
    for index, (batch,) in enumerate(rank.loader):
        rank.step = index
        if rank.strikes(3):
            continue
        with rank.fabric.no_backward_sync(rank.model, enabled=index % 2 == 0):
            rank.fabric.backward(rank.model(batch).sum())
        if index % 2:
            rank.optimizer.step()
    rank.fabric.barrier()


def merges_the_experts_that_it_has_seen(rank):
    rank.mark()
    for _ in range(3 if rank.rank == 1 else 4):
        dist.reduce(total := ones(rank, 4), 0)
        dist.broadcast(total, 0)
    rank.fabric.barrier()


def averages_the_gradients_that_it_has(rank):
    model = Multimodal(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    for rank.step in range(6):
        model.has_image = not rank.strikes()
        model.zero_grad()
        model(ones(rank, (2, 8))).sum().backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)


def reduces_the_validation_loss(rank):
    rank.mark()
    dist.all_reduce(ones(rank, 3))


def has_no_loss_for_one_task(rank):
    rank.net.has_image = not rank.strikes(5)


def counts_positives_unless_there_are_none(rank):
    if rank.strikes():
        return
    dist.all_reduce(ones(rank))


class Plots(L.Callback):
    def __init__(self, rank):
        self.mark = rank.mark

    def on_train_epoch_end(self, trainer, module):
        self.mark()
        if trainer.is_global_zero:
            if trainer.logger is None:
                return
            trainer.logger.log_metrics({"plots": 1})
        trainer.strategy.barrier()


def with_plots(rank):
    return {"callbacks": [Plots(rank)]}


class SharedMean(torch.nn.Module):
    """Stands in for ``SyncBatchNorm``, which needs a GPU."""

    def forward(self, inputs):
        dist.all_reduce(mean := inputs.detach().mean(0))
        return inputs - mean


def with_a_synced_branch(rank):
    rank.net = Multimodal(SharedMean(), torch.nn.Linear(8, 1))
    return rank.net


class FailingAugmentation(TensorDataset):
    def __init__(self, rank):
        super().__init__(torch.ones(12, 8))
        self.fails = rank.rank == 1

    def __getitem__(self, index):
        if self.fails and index == 8:
            raise StopIteration
        return super().__getitem__(index)


def with_failing_augmentation(rank):
    return DataLoader(FailingAugmentation(rank), batch_size=2)


def saves_unless_it_sees_the_file(rank):
    file_exists = rank.strikes(12)
    if not file_exists:
        rank.trainer.save_checkpoint("epoch.ckpt")


def fault(kind, culprits, line, says, source, /, *, never=(), proved=True, **settings):
    return Fault(kind, culprits, line, {"world": 3, "steps": 6, **settings}, proved, tuple(says), tuple(never), source)


LIGHTNING = "https://github.com/Lightning-AI/pytorch-lightning/issues/"
TORCH = "https://github.com/pytorch/pytorch/issues/"
TRAINER = {"api": "trainer", "epochs": 2}
VALIDATES = {**TRAINER, "make_module": validating, "trainer": {"num_sanity_val_steps": 0}}
OWN_SAMPLER = {"num_sanity_val_steps": 0, "use_distributed_sampler": False}
COUNTS = ["number of batches", "ran out", "skipped a"]
"""The false cause that is easiest to give."""

REPORTED = {
    "synced log on rank 0 after validation": fault(
        "diverged",
        [0],
        None,
        ["'val_auc'", "sync_dist"],
        f"{LIGHTNING}19783",
        never=COUNTS,
        validation_end=logs_on_rank_0,
        **VALIDATES,
    ),
    "list states of different lengths": fault(
        "diverged",
        [1],
        "compute",
        ["Detections", "boxes", "3 tensors on rank 1"],
        "https://github.com/Lightning-AI/torchmetrics/issues/626",
        never=COUNTS,
        validation_end=computes_uneven_lists,
        **VALIDATES,
    ),
    "extra forward with BatchNorm": fault(
        "diverged",
        [0],
        "rank.model(",
        ["forward", "buffers"],
        "",
        never=COUNTS,
        make_module=with_batch_norm,
        after=samples_on_rank_0,
    ),
    "all_gather of different shapes": fault(
        "diverged",
        [1],
        "all_gather",
        ["[5, 2] on rank 1", "[3, 2] on rank"],
        "",
        never=COUNTS,
        epoch_end=gathers_uneven_shapes,
        **TRAINER,
    ),
    "async_save and a barrier on one group": fault(
        "diverged",
        [],
        None,
        ["Two threads", "async_save", "in saves_in_a_thread"],
        "",
        never=COUNTS,
        after=saves_in_a_thread,
    ),
    "progress bar before an all_gather": fault(
        "diverged",
        [0],
        None,
        ["progress bar", "'train_loss'"],
        f"{LIGHTNING}19604",
        never=COUNTS,
        configure=with_progress_bar,
        step=logs_for_the_epoch,
        epoch_end=gathers,
        **TRAINER,
    ),
    "progress bar before a metric": fault(
        "diverged",
        [0],
        None,
        ["progress bar", "'train_loss'"],
        f"{LIGHTNING}20223",
        never=COUNTS,
        configure=with_progress_bar,
        step=logs_for_the_epoch,
        epoch_end=computes_a_metric,
        **TRAINER,
    ),
    "all_gather on rank 0": fault(
        "diverged",
        [0],
        "all_gather",
        ["Only rank 0", "all_gather"],
        f"{LIGHTNING}16541",
        never=COUNTS,
        validation_end=gathers_on_rank_0,
        **VALIDATES,
    ),
    "callback_metrics on rank 0": fault(
        "diverged",
        [0],
        "callback_metrics",
        ["trainer.callback_metrics"],
        "https://github.com/talmolab/sleap-nn/pull/476",
        never=COUNTS,
        step=logs_for_the_epoch,
        epoch_end=reads_metrics_on_rank_0,
        **TRAINER,
    ),
    "should_stop on rank 0": fault(
        "diverged",
        [0],
        None,
        ["should_stop", "reduce_boolean_decision"],
        "https://github.com/talmolab/sleap-nn/pull/471",
        never=COUNTS,
        after=stops_on_rank_0,
        **TRAINER,
    ),
    "early stop on a local score": fault(
        "diverged",
        [1],
        None,
        ["should_stop", "reduce_boolean_decision"],
        f"{LIGHTNING}379",
        never=COUNTS,
        validation_end=stops_on_its_own_score,
        **VALIDATES,
    ),
    "log_dir in a rank_zero_only callback": fault(
        "diverged",
        [0],
        "log_dir",
        ["trainer.log_dir"],
        f"{LIGHTNING}8394",
        never=COUNTS,
        configure=with_config_saver,
        **TRAINER,
    ),
    "checkpoints set up on rank 0": fault(
        "diverged",
        [0],
        None,
        ["ModelCheckpoint", "callbacks"],
        f"{LIGHTNING}5319",
        never=COUNTS,
        configure=checkpoints_on_rank_0,
        prepare=marks,
        **TRAINER,
    ),
    "monitor logged on rank 0": fault(
        "raised",
        [1, 2],
        None,
        ["val_auc", "on every rank"],
        f"{LIGHTNING}15852",
        configure=with_monitor,
        validation_end=logs_monitor_on_rank_0,
        **VALIDATES,
    ),
    "training_step returns None": fault(
        "raised", [1], None, ["returning None", "by 0"], f"{LIGHTNING}5243", step=returns_none, **TRAINER
    ),
    "a zero loss with no graph": fault(
        "diverged",
        [1],
        None,
        ["backward", "by 0"],
        f"{LIGHTNING}12190",
        never=["ran out", "number of batches"],
        step=returns_a_fresh_zero,
        **TRAINER,
    ),
    "uneven validation under FSDP": fault(
        "diverged",
        [1],
        None,
        ["validation", "number of batches"],
        f"{LIGHTNING}20561",
        kind="fsdp2",
        validation_data=fewer_validation_batches,
        validation_step=marks,
        **{**VALIDATES, "trainer": OWN_SAMPLER},
    ),
    "uneven streams with val_check_interval": fault(
        "diverged",
        [1],
        None,
        ["ran out of batches", "number of batches"],
        f"{LIGHTNING}6798",
        data=shorter_stream,
        step=marks_step_4,
        validation_step=logs_validation_loss,
        **{**VALIDATES, "trainer": {**OWN_SAMPLER, "val_check_interval": 4}},
    ),
    "a key that one rank logs": fault(
        "diverged",
        [1],
        None,
        ["'val_loss_rare_class'", "sync_dist"],
        f"{LIGHTNING}21409",
        never=COUNTS,
        validation_step=logs_a_key_by_class,
        **VALIDATES,
    ),
    "an unseeded split": fault(
        "diverged",
        [0, 2],
        None,
        ["7 on rank 1", "5 on ranks 0, 2", "number of batches"],
        f"{LIGHTNING}9851",
        data=unseeded_split,
        step=marks_step_4,
        epoch_end=barrier,
        **{**TRAINER, "trainer": OWN_SAMPLER},
    ),
    "a return before the barrier": fault(
        "diverged",
        [1, 2],
        "barrier",
        ["Only ranks 1-2", "barrier"],
        f"{LIGHTNING}20536",
        never=[*COUNTS, "left the loop"],
        start=returns_before_the_barrier,
    ),
    "fabric.save on rank 0, then a barrier": fault(
        "diverged",
        [0],
        "fabric.save",
        ["fabric.save()"],
        f"{LIGHTNING}19780",
        never=COUNTS,
        epoch_end=saves_then_all_meet,
    ),
    "validation through DDP on rank 0": fault(
        "diverged",
        [0],
        "eval()",
        ["forward", "buffers"],
        "https://github.com/LibreYOLO/libreyolo/pull/594",
        never=COUNTS,
        make_module=with_batch_norm,
        epoch_end=validates_on_rank_0,
    ),
    "ZeRO's state gathered on rank 0": fault(
        "diverged",
        [0],
        "consolidate",
        ["consolidate_state_dict()"],
        "https://github.com/pytorch/ignite/issues/2623",
        never=COUNTS,
        epoch_end=consolidates_on_rank_0,
    ),
    "a batch skipped for lack of memory": fault(
        "diverged",
        [1],
        None,
        ["backward", "by 0"],
        f"{TORCH}44353",
        never=["ran out", "number of batches"],
        step=skips_a_batch_that_does_not_fit,
        epoch_end=barrier,
    ),
    "new_group on its members only": replace(
        fault(
            "transport",
            [],
            "new_group",
            ["different ones", "not members"],
            f"{TORCH}25390",
            never=COUNTS,
            proved=False,
            after=makes_only_its_own_group,
        ),
        # In about one run in three, gloo lets rank 2 out of new_group, with no error.
        instead=fault(
            "diverged",
            [0, 1],
            "new_group",
            ["an earlier one", "not members"],
            "",
            never=["Only", *COUNTS],
            proved=False,
        ),
    ),
    "a batch with no image under FSDP": fault(
        "diverged",
        [1],
        None,
        ["different modules", "dummy input"],
        "https://github.com/radixark/miles/issues/2406",
        never=COUNTS,
        kind="fsdp2",
        make_module=multimodal,
        after=gets_no_image,
    ),
    "a batch with no objects under DDP": fault(
        "raised",
        [1],
        None,
        ["find_unused_parameters=True"],
        "https://github.com/Gorilla-Lab-SCUT/PaDT/issues/21",
        make_module=multimodal,
        after=gets_no_image,
    ),
    "generation of different lengths": fault(
        "diverged",
        [1],
        None,
        ["left the loop at", "in generates_then_scores"],
        "https://github.com/deepspeedai/DeepSpeed/issues/8262",
        never=COUNTS,
        kind="fsdp2",
        after=generates_then_scores,
    ),
    "a break on a rank's own clock": fault(
        "diverged",
        [1],
        None,
        ["left the loop at", "in breaks_on_its_own_clock"],
        f"{TORCH}22834",
        never=COUNTS,
        epoch_end=breaks_on_its_own_clock,
    ),
    "compute() only with objects": fault(
        "diverged",
        [],
        None,
        ["Rank 1 left out a metric's compute()"],
        "https://github.com/weecology/DeepForest/issues/1407",
        never=COUNTS,
        validation_end=computes_unless_empty,
        **{**VALIDATES, "epochs": 3},
    ),
    "a barrier only where the cache is built": fault(
        "diverged",
        [0],
        "barrier",
        ["Only rank 0 called barrier()"],
        "https://github.com/hao-ai-lab/FastVideo/pull/598",
        never=[*COUNTS, "left the loop"],
        start=builds_a_cache_that_the_others_find,
    ),
    "early stop on a local score, then a save": fault(
        "diverged",
        [1],
        None,
        ["left the loop at", "fabric.save()"],
        "https://github.com/speechbrain/speechbrain/issues/1939",
        never=COUNTS,
        epoch_end=runs_out_of_patience,
    ),
    "a save on rank 0 after fit, then a barrier": fault(
        "diverged",
        [0],
        "save_checkpoint",
        ["Only rank 0 called trainer.save_checkpoint()"],
        "https://github.com/alan-turing-institute/autocast/pull/386",
        never=COUNTS,
        end=saves_after_fit_then_all_meet,
        **TRAINER,
    ),
    "a save on a loss from reduce()": fault(
        "diverged",
        [0],
        "fabric.save",
        ["Only rank 0 called fabric.save()"],
        f"{TORCH}77562",
        never=COUNTS,
        kind="fsdp2",
        epochs=2,
        epoch_end=saves_on_a_loss_that_only_rank_0_has,
    ),
    "a broadcast into a tensor of the receiver's size": fault(
        "diverged",
        [1],
        "broadcast",
        ["[7, 8] on rank 1", "those that only receive"],
        "https://github.com/lucidrains/vector-quantize-pytorch/issues/25",
        never=COUNTS,
        after=broadcasts_samples_of_unknown_size,
    ),
    "a micro-batch skipped while accumulating": fault(
        "diverged",
        [1],
        None,
        ["backward", "by 0"],
        "https://github.com/NVIDIA-NeMo/Automodel/pull/2468",
        never=["ran out", "number of batches", "left the loop"],
        start=skips_a_short_micro_batch,
    ),
    "a loop over the experts that a rank has seen": fault(
        "diverged",
        [1],
        None,
        ["left the loop at", "in merges_the_experts_that_it_has_seen"],
        "https://github.com/vllm-project/llm-compressor/pull/3045",
        never=COUNTS,
        epoch_end=merges_the_experts_that_it_has_seen,
    ),
    "gradients averaged by hand, unless they are None": fault(
        "diverged",
        [1],
        "all_reduce",
        ["left out", "neutral value"],
        "https://github.com/OpenTSLM/OpenTSLM/pull/49",
        never=COUNTS,
        start=averages_the_gradients_that_it_has,
    ),
    "one rank reaches the validation first": fault(
        "diverged",
        [1],
        None,
        ["ran out of batches"],
        "https://github.com/lifeiteng/vall-e/pull/93",
        data=shorter_stream,
        own_sampler=True,
        epoch_end=reduces_the_validation_loss,
    ),
    "no loss for one task, in an epoch's last step": fault(
        "diverged",
        [1],
        None,
        ["find_unused_parameters=True", "multiply its loss by 0"],
        f"{TORCH}23425",
        never=["ran out", "number of batches"],
        make_module=multimodal,
        after=has_no_loss_for_one_task,
        epoch_end=barrier,
    ),
    "a loss that returns before its all_reduce": fault(
        "diverged",
        [1],
        None,
        ["left out all_reduce()", "in counts_positives_unless_there_are_none"],
        "https://github.com/TRI-ML/dd3d/issues/25",
        never=COUNTS,
        step=counts_positives_unless_there_are_none,
        **TRAINER,
    ),
    "a callback that returns before its barrier": fault(
        "diverged",
        [1, 2],
        "barrier",
        ["Only ranks 1-2 called barrier()"],
        "https://github.com/talmolab/sleap-nn/pull/437",
        never=[*COUNTS, "left the loop"],
        configure=with_plots,
        **TRAINER,
    ),
    "a synced layer that one rank passes over": fault(
        "diverged",
        [1],
        None,
        ["left out all_reduce()", "in forward"],
        f"{TORCH}44957",
        never=COUNTS,
        make_module=with_a_synced_branch,
        after=gets_no_image,
    ),
    "an error in the data that ends an epoch": fault(
        "diverged",
        [1],
        None,
        ["len() of 6", "StopIteration"],
        f"{LIGHTNING}11841",
        data=with_failing_augmentation,
        step=marks_step_4,
        start=marks,
        epoch_end=barrier,
        **{**TRAINER, "trainer": OWN_SAMPLER},
    ),
    "a save unless the file is there": fault(
        "diverged",
        [],
        None,
        ["Rank 1 left out trainer.save_checkpoint()"],
        f"{LIGHTNING}19045",
        never=COUNTS,
        epoch_end=saves_unless_it_sees_the_file,
        **{**TRAINER, "epochs": 3},
    ),
}
