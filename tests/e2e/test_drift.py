"""Faults that never hang get one loud verdict, which ends nothing. What differs by design gets none."""

import pytest

from harness import drifting, run
from harness.abilities import FSDP2_ON_CPU
from harness.drifting import Plan
from lightning_collguard._internals.protocol import codec
from lightning_collguard.drift import comparison, explain_drift
from lightning_collguard.drift.fingerprints import Fingerprints

MISTAKES = {
    drifting.bypasses_the_wrapper: ([], "0.weight differs between ranks 0-2 at step 1", "bypasses the DDP wrapper"),
    drifting.bypasses_with_gradients_that_sum_to_zero: ([], "Parameter weight", "bypasses the DDP wrapper"),
    drifting.bypasses_and_drops_the_wrapper: ([], "0.weight", "bypasses the DDP wrapper"),
    drifting.loads_on_rank_0: ([0], "since the start", "loaded or initialised"),
    drifting.loads_a_frozen_layer_on_rank_0: ([0], "0.weight", "since the start", "loaded or initialised"),
    drifting.loads_different_checkpoints: ([2], "step count", "12 on ranks 0-1; 6 on rank 2", "different checkpoints"),
    drifting.unfreezes_late: ([], "0.weight", "unfrozen"),
    drifting.skips_an_update: ([1], "rank 1 skipped optimizer.step()"),
    drifting.changes_a_weight_near_the_end: ([2], "2.bias differs between rank 2 and ranks 0-1", "still equal"),
    drifting.steps_its_scheduler_on_rank_0: ([0], "0.01 on ranks 1-2; 0.001 on rank 0", "scheduler"),
    drifting.bypasses_the_wrapper_under_noise: ([], "0.weight", "bypasses the DDP wrapper"),
    drifting.never_removes_its_noise: ([], "0.weight", "something changes the weights"),
    drifting.bypasses_with_no_loader: ([], "0.weight", "bypasses the DDP wrapper"),
}
BY_DESIGN = [
    drifting.trains_plainly,
    drifting.accumulates,
    drifting.averages_by_hand,
    drifting.reduces_gradients_by_hand,
    drifting.uses_post_local_sgd,
    drifting.compresses_gradients,
    drifting.has_experts,
    drifting.has_an_optimizer_of_its_own_on_rank_0,
    drifting.keeps_statistics_in_a_frozen_parameter,
    drifting.swaps_weights_on_rank_0_to_evaluate,
    drifting.removes_noise_before_the_update,
    drifting.removes_noise_after_the_update,
    drifting.adds_noise_for_the_next_batch,
    drifting.removes_noise_late_with_no_loader,
    drifting.adds_noise_to_weights_near_zero,
    drifting.minimises_sharpness,
    drifting.shards_the_optimizer,
    drifting.joins_uneven_inputs,
    drifting.rounds_differently,
    drifting.becomes_nan_everywhere,
    drifting.repeats_one_batch,
    drifting.mixes_in_a_common_loader,
]
MISTAKES_ON_A_MESH = {
    drifting.changes_a_learning_rate_under_fsdp: ([3], "0.1 on ranks 0-2; 0.05 on rank 3"),
    drifting.changes_one_copy_of_a_shard: ([], "1.weight differs between ranks 1, 3"),
}
BY_DESIGN_ON_A_MESH = [
    drifting.shards_fully,
    drifting.shards_and_replicates,
    drifting.gives_tensor_parallel_ranks_the_same_batches,
]
TRAINERS = {
    "noise until the update": ((drifting.Noisy, "batch start", "before update"), None),
    "noise until the batch ends": ((drifting.Noisy, "batch start", "batch end"), None),
    "noise for the next batch": ((drifting.Noisy, "batch end", "before update"), None),
    "noise in the last batch only": ((drifting.Noisy, "batch start", "batch end", 11), None),
    "manual_backward": ((drifting.Manual, 99), None),
    "noise that stays": ((drifting.Noisy, "batch start", None, 3), "something changes the weights"),
    "noise that stays, in the last batch": ((drifting.Noisy, "batch start", None, 11), "something changes the weights"),
    "loss.backward": ((drifting.Manual, 0), "Call self.manual_backward(loss)"),
    "loss.backward later on": ((drifting.Manual, 3), "self.manual_backward(loss)"),
}
"""The module of each fit, and what its verdict must say, if it is to get one."""


def fingerprints_of(job, scenario):
    name = getattr(scenario, "__name__", scenario)
    return {rank: codec.decode(Fingerprints, job.result(rank)[name]) for rank in range(job.world)}


def check_mistakes(job, mistakes):
    """Assert that each mistake shows in its fingerprints, and that the job was told of one and went on."""
    for scenario, (culprits, *phrases) in mistakes.items():
        found = comparison.find_drift(fingerprints_of(job, scenario))
        assert found is not None, scenario.__name__
        finding = explain_drift.describe_drift(found)
        assert list(finding.culprits) == culprits and all(each in finding.summary for each in phrases), scenario
    assert [(each["kind"], each["fatal"]) for each in job.finished().incidents] == [("drifted", False)], job.gist
    assert job.output.count("replicas drifted") == 1, job.gist


def check_legal(job, scenarios):
    for scenario in scenarios:
        sent = fingerprints_of(job, scenario)
        assert comparison.find_drift(sent) is None and not comparison.find_same_batches(sent), scenario.__name__


def test_each_mistake_is_named_with_its_cause():
    job = run(drifting.run_scenarios, scenarios=[*MISTAKES, drifting.does_not_shard], world=3)
    check_mistakes(job, MISTAKES)
    assert job.output.count("get the same batches") == 1, job.gist


def test_what_differs_by_design_gets_no_verdict():
    job = run(drifting.run_scenarios, scenarios=BY_DESIGN, world=3).finished(quiet=True)
    check_legal(job, BY_DESIGN)
    for compared in (drifting.accumulates, drifting.compresses_gradients, drifting.has_experts):
        assert fingerprints_of(job, compared)[0].series[0].checks[-1].at_epoch_end, compared.__name__


@pytest.mark.skipif(not FSDP2_ON_CPU, reason="this torch has no FSDP2 on CPU")
def test_only_the_copies_of_a_shard_are_compared():
    job = run(drifting.run_scenarios, scenarios=[*BY_DESIGN_ON_A_MESH, *MISTAKES_ON_A_MESH], on_mesh=True, world=4)
    check_legal(job, BY_DESIGN_ON_A_MESH)
    check_mistakes(job, MISTAKES_ON_A_MESH)


@pytest.mark.gpu
def test_fingerprints_are_read_from_a_gpu():
    job = run(drifting.run_scenarios, scenarios=[drifting.trains_plainly, drifting.bypasses_the_wrapper], gpu=True)
    check_legal(job, [drifting.trains_plainly])
    check_mistakes(job, {drifting.bypasses_the_wrapper: ([], "0.weight", "bypasses the DDP wrapper")})


def test_a_trainer_is_told_of_drift_in_its_own_terms_and_never_of_noise_that_is_taken_away():
    job = run(drifting.fit_each, modules={name: module for name, (module, _) in TRAINERS.items()}).finished()
    for name, (_, phrase) in TRAINERS.items():
        sent = fingerprints_of(job, name)
        found = comparison.find_drift(sent)
        assert sent[0].series[0].checks and (found is None) == (phrase is None), name
        if found is not None:
            finding = explain_drift.describe_drift(found)
            text = f"{finding.summary} {finding.advice}"
            assert phrase in text and "fabric" not in text and "wrapped" not in text, name


def test_a_trainer_with_three_silent_faults_hears_of_each_once():
    plan = Plan(shards=False, syncs_val_loss=False, train_keys={(0, 4): ["cat"], (1, 4): ["dog"]})
    job = run(drifting.fit, plan=plan).finished()
    by_kind = {each["kind"]: each for each in job.incidents}
    assert len(job.incidents) == 2 and job.output.count("get the same batches") == 1, job.gist
    assert "'cat' on rank 0; 'dog' on rank 1" in by_kind["diverged"]["summary"]
    summary = by_kind["drifted"]["summary"]
    assert "at step 12: 0.01 on rank 0; 0.001 on rank 1" in summary and "monitors 'val_loss'" in summary


@pytest.mark.parametrize("keys", [{}, {1: ["dog", "cat"]}], ids=["same order", "another order"])
@pytest.mark.sampled
def test_keys_are_compared_by_their_order_and_training_is_unchanged(keys):
    plan = Plan(validation_keys=keys)
    job = run(drifting.fit, plan=plan).finished(quiet=not keys)
    assert [each["kind"] for each in job.incidents] == ["diverged"] * len(keys), job.gist
    assert not keys or job.result(1) == run(drifting.fit, plan=plan, guarded=False).finished().result(1)
