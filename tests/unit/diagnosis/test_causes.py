"""The cause of a divergence, from made-up histories of collectives."""

import pytest

from lightning_collguard.diagnosis import callers, explain_divergence
from lightning_collguard.diagnosis.divergence import find_divergence
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs
from lightning_collguard.protocol.messages import (
    TRAINING,
    Evidence,
    Heartbeat,
    RankView,
    Site,
    Trace,
    TrainerState,
    Wait,
)

BACKWARD = Site("all_reduce", "float[9]", 36, "backward", routine=callers.BACKWARD.name, blocks=("job.py:3 in f",))
NEXT_BATCH = Site("broadcast", key="next", routine=callers.NEXT_BATCH.name, by_trainer=True)
SYNCED_LOG = Site("barrier", key="log", via=callers.SYNCED_LOG.name, by_trainer=True)
STEPS = [BACKWARD] * 4


def barrier(key="barrier", **fields):
    return Site("barrier", key=key, via="barrier()", frames=(f"job.py:9 in {key}",), **fields)


def rank(*history, steps=4, earlier_steps=0, batches=4, exhausted=False, **evidence):
    counts = {"step": steps, "steps": earlier_steps + steps, "earlier_steps": earlier_steps, "batches": batches}
    return history, {**counts, "data_exhausted": exhausted}, evidence


def verdict(*ranks):
    """Return the culprits and the text for ranks that each wait in the last collective of their history."""
    views = []
    for number, (history, counts, evidence) in enumerate(ranks):
        last, seq = history[-1], len(history)
        members = ((0, len(ranks), 1),)
        wait = Wait(last.op, "0", members, 3.0, 60.0, None, seq, last.shape, last.nbytes)
        heartbeat = Heartbeat(number, phase=TRAINING, wait=wait, entered={"0": seq}, **counts)
        traces = {"0": Trace(seq, tuple(range(seq)))}
        views.append(RankView(heartbeat, evidence=Evidence(sites=history, traces=traces, **evidence)))
    (graph,) = find_wait_graphs(views)
    finding = explain_divergence.describe(find_divergence(graph, graph.collectives[0]))
    return list(finding.culprits), f"{finding.summary} {finding.advice}"


def test_two_ways_to_call_a_barrier_do_not_count_as_a_stray():
    """In turn, one rank calls torch's barrier where the others call the strategy's. Later, rank 0 adds one."""

    def history(number):
        mixed = [barrier("torch" if number == odd else "strategy") for odd in (0, 2, 3)]
        return [BACKWARD, mixed[0], BACKWARD, mixed[1], BACKWARD, BACKWARD, mixed[2], *STEPS]

    others = [rank(*history(number), BACKWARD) for number in (1, 2, 3)]
    culprits, text = verdict(rank(*history(0), barrier("stray")), *others)
    assert culprits == [0] and "in stray" in text


@pytest.mark.parametrize(
    ("counts", "said"),
    [
        ({"batches": 5}, "ran out of batches"),
        ({"batches": 4}, "skipped a backward pass"),
        ({"batches": 5, "exhausted": True}, "Only rank 0 called barrier()"),
    ],
    ids=["the other has more", "the other has as many", "the other is in its next epoch"],
)
def test_a_rank_has_run_out_of_batches_only_if_another_has_more(counts, said):
    culprits, text = verdict(rank(*STEPS, barrier(), exhausted=True), rank(*STEPS, BACKWARD, **counts))
    assert culprits == [0] and said in text and ("number of batches" in text) == ("ran out" in said)


def test_steps_of_an_earlier_fit_are_not_taken_for_a_skipped_backward():
    culprits, text = verdict(rank(*STEPS, barrier(), earlier_steps=10), rank(*STEPS, BACKWARD))
    assert culprits == [0] and "Only rank 0 called barrier()" in text


def test_ranks_in_new_group_are_not_said_to_be_the_only_ones_that_called_it():
    new_group = Site("new_group", key="group", via=callers.NEW_GROUP.name, frames=("job.py:9 in f",))
    culprits, text = verdict(rank(*STEPS, new_group), rank(*STEPS, BACKWARD))
    assert culprits == [0] and "Rank 0 waited in new_group() at job.py:9" in text
    assert "an earlier one" in text and "Only" not in text


def test_a_key_that_one_rank_logs_after_the_last_batch_is_not_put_down_to_the_data():
    steps = [NEXT_BATCH, BACKWARD] * 4
    logging = rank(*steps, SYNCED_LOG, exhausted=True, trainer=TrainerState(0, synced_keys=("'auc'",)))
    culprits, text = verdict(logging, rank(*steps, NEXT_BATCH, batches=5, exhausted=True, trainer=TrainerState(1)))
    assert culprits == [0] and "logged 'auc'" in text and "batches" not in text


@pytest.mark.parametrize(("passed", "said"), [(BACKWARD.blocks, "left the loop at job.py:3"), ((), "Only rank 0")])
def test_a_call_that_every_rank_gets_to_after_the_loop_is_not_the_fault(passed, said):
    culprits, text = verdict(rank(*STEPS, barrier(passed_loops=passed)), rank(*STEPS, BACKWARD, batches=5))
    assert culprits == [0] and said in text


@pytest.mark.parametrize(("rows", "culprits"), [((3, 5, 3), [1]), ((5, 3, 5), [1]), ((3, 5), []), ((3, 4, 5), [])])
def test_the_odd_shape_is_named_only_where_most_ranks_agree(rows, culprits):
    gathers = [Site("all_gather", f"float[{count}]", 4 * count, "gather", via="all_gather()") for count in rows]
    named, text = verdict(*(rank(*STEPS, site) for site in gathers))
    assert named == culprits and all(site.shape in text for site in gathers)


def test_a_setting_that_differs_is_the_cause_only_where_the_users_own_call_is_not():
    one, two = ({"accumulate_grad_batches": value} for value in "12")
    _, text = verdict(rank(*STEPS, BACKWARD, setup=one), rank(*STEPS, NEXT_BATCH, setup=two))
    assert text.startswith("The ranks' set-up differs: accumulate_grad_batches is 1 on rank 0 and 2 on rank 1.")
    _, text = verdict(rank(*STEPS, BACKWARD, setup=one), rank(*STEPS, barrier(conditional=True), setup=two))
    assert text.startswith("Only rank 1 called barrier()") and "accumulate_grad_batches" in text
