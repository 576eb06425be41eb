"""The cause of a divergence, from made-up histories of collectives."""

import pytest
from msgspec.structs import replace

from lightning_collguard._internals.protocol.messages import (
    TRAINING,
    Evidence,
    Heartbeat,
    RankState,
    RankView,
    Site,
    Trace,
    TrainerState,
    Wait,
)
from lightning_collguard.diagnosis import callers, explain_divergence
from lightning_collguard.diagnosis.divergence import find_divergence
from lightning_collguard.diagnosis.wait_graph import find_wait_graphs

BACKWARD = Site("all_reduce", "float[9]", 36, "backward", routine=callers.BACKWARD.name, blocks=("job.py:3 in f",))
NEXT_BATCH = Site("broadcast", key="next", routine=callers.NEXT_BATCH.name, by_trainer=True)
SYNCED_LOG = Site("barrier", key="log", via=callers.SYNCED_LOG.name, by_trainer=True)
STEPS = [BACKWARD] * 4


def barrier(key="barrier", **fields):
    return Site("barrier", key=key, via="barrier()", frames=(f"job.py:9 in {key}",), **fields)


def rank(*history, steps=4, earlier_steps=0, batches=4, exhausted=False, **evidence):
    counts = {"step": steps, "steps": earlier_steps + steps, "earlier_steps": earlier_steps, "batches": batches}
    return history, {**counts, "data_exhausted": exhausted}, evidence


def verdict(*ranks, exited=0):
    """Return the culprits and the text for ranks that each wait in the last collective of their history.

    ``exited`` more ranks have ended just before that collective, and have sent no history.
    """
    views = []
    for number, (history, counts, evidence) in enumerate(ranks):
        last, seq = history[-1], len(history)
        members = ((0, len(ranks) + exited, 1),)
        wait = Wait(last.op, "0", members, 3.0, 60.0, None, seq, last.shape, last.nbytes)
        heartbeat = Heartbeat(number, phase=TRAINING, wait=wait, entered={"0": seq}, **counts)
        traces = {"0": Trace(seq, tuple(range(seq)))}
        views.append(RankView(heartbeat, evidence=Evidence(sites=history, traces=traces, **evidence)))
    for number in range(len(ranks), len(ranks) + exited):
        views.append(RankView(Heartbeat(number, state=RankState.EXITED, entered={"0": seq - 1}, **counts)))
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


def in_closure(*lines, key=None, path="/env/site-packages/torch/optim/lbfgs.py"):
    frames = tuple(f"{path}:{line} in step" for line in lines)
    return replace(BACKWARD, key=key or f"closure {lines}", in_optimizer=frames)


@pytest.mark.parametrize("other", [NEXT_BATCH, in_closure(10), in_closure(20, 7)])
def test_a_closure_that_is_called_again_on_some_ranks_is_named_and_no_rank_is_blamed(other):
    start = [NEXT_BATCH, in_closure(10)]
    culprits, text = verdict(rank(*start, in_closure(20, 5)), rank(*start, other))
    assert culprits == [] and "On rank 0 it called the closure again, from torch/optim/lbfgs.py" in text
    assert callers.SAME_LOSS in text and "run backward" not in text


def test_an_optimizer_that_may_always_call_its_closure_twice_gets_both_fixes():
    first, second = (in_closure(line, path="sam.py") for line in (10, 20))
    _, text = verdict(rank(first, second), rank(first, NEXT_BATCH))
    assert callers.SAME_LOSS in text and "make each call run backward" in text


@pytest.mark.parametrize("lines", [(10, 10), (20, 10), (20, 20)])
def test_a_stray_call_inside_a_closure_is_not_put_down_to_the_optimizer(lines):
    ours, theirs = map(in_closure, lines)
    start = [in_closure(10), in_closure(20), in_closure(10)]
    _, text = verdict(rank(*start, ours), rank(*start, barrier(in_optimizer=theirs.in_optimizer)))
    assert "closure" not in text and "barrier()" in text


def test_lbfgs_is_mentioned_where_backward_passes_have_no_stack():
    on_gpu = replace(BACKWARD, key="")
    _, text = verdict(rank(on_gpu, on_gpu, stack=("torch/optim/lbfgs.py:20 in step",)), rank(on_gpu, NEXT_BATCH))
    assert "LBFGS is running on rank 0" in text and callers.SAME_LOSS in text


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ({"frames": ("a.py:1 in f", "a.py:5 in g")}, {"frames": ("a.py:1 in f", "a.py:7 in h")}, "from a.py:7 in h"),
        ({"op": "broadcast"}, {"op": "all_gather"}, "(in its all_gather)"),
        ({}, {}, "call stack 2 of 2"),
    ],
)
def test_two_sides_are_never_described_in_the_same_words(ours, theirs, said):
    sites = [replace(barrier(), key=key, **fields) for key, fields in (("ours", ours), ("theirs", theirs))]
    _, text = verdict(*(rank(*STEPS, site) for site in sites))
    assert said in text


@pytest.mark.parametrize(
    ("setup", "start", "said"),
    [
        ({}, [], "find_unused_parameters=True"),
        ({"find_unused_parameters": "True"}, [], "every output of the model"),
        ({}, [Site("all_gather", key="forward", routine=callers.SHARDED_FORWARD.name)], "every module's output"),
    ],
)
def test_a_backward_pass_that_one_rank_lacks_gets_a_fix_for_each_cause(setup, start, said):
    ahead = rank(*start, *STEPS, barrier(), exhausted=True, setup=setup)
    _, text = verdict(ahead, rank(*start, *STEPS, BACKWARD, setup=setup))
    assert "multiply its loss by 0" in text and said in text
    assert ("find_unused_parameters" in text) == ("find_unused_parameters" in said)


@pytest.mark.parametrize(("earlier", "left_out"), [((3, 5), True), ((3, 3), False)])
def test_sizes_that_one_line_passes_in_turn_may_mean_that_a_call_was_left_out(earlier, left_out):
    def reduce(size):
        return Site("all_reduce", f"float[{size}]", 4 * size, "loop", via="all_reduce()")

    _, text = verdict(*(rank(*map(reduce, (*earlier, size))) for size in (3, 5)))
    assert "one shape" in text and ("left out" in text) == left_out


@pytest.mark.parametrize(
    ("history", "said"),
    [
        ([BACKWARD, barrier("save", conditional=True), barrier()], "Only rank 0 called barrier() at job.py:9 in save"),
        ([BACKWARD, barrier("best"), barrier()], "the extra one, such as barrier() at job.py:9 in best"),
        ([barrier("start", conditional=True), BACKWARD, barrier()], "Only rank 0 called barrier() at job.py:9 in barr"),
    ],
    ids=["under a test of the rank", "under another test", "before a step"],
)
def test_ranks_that_have_exited_are_not_said_to_have_left_out_the_call_that_hangs(history, said):
    culprits, text = verdict(rank(*history), exited=1)
    assert culprits == [0] and said in text
