"""A few generated programs, legal and faulty. benchmarks/do_no_harm.py runs a thousand of each."""

import pytest

from harness import programs
from harness.abilities import needs_gloo_recorder

LEGAL_SEEDS = [0, 1, 13, 19, 21, 37]
FAULTY_SEEDS = [3, 6, 7, 8, 20, 22, 30, 91]


def test_a_seed_always_gives_the_same_program():
    first, second = (programs.inject_fault(programs.generate(7)) for _ in range(2))
    assert first == second and "FAULT" in str(first)


def test_a_thousand_seeds_cover_every_action_and_fault():
    generated = [programs.inject_fault(programs.generate(seed)) for seed in range(1000)]
    actions = [action for program in generated for action in program.actions]
    slow = {(action.kind, action.variant) for action in actions if action.pause >= 2 or action.kind == "probe"}
    assert slow == {(name, variant) for name, kind in programs.KINDS.items() for variant in kind.variants}
    assert {program.fault.kind for program in generated} == set(programs.FAULTS)


def check_legal(program):
    job = programs.launch(program).wait(may_hang=True)
    if not programs.finished_cleanly(job):
        twin = programs.launch(program, guarded=False).wait(may_hang=True)
        assert programs.finished_cleanly(twin), f"the program fails unguarded too\n{program}\n{twin.gist}"
        pytest.fail(f"the guard harmed a legal program\n{program}\n{job.gist}")
    assert not programs.drift_verdicts(job), str(program)


def check_faulty(program):
    job = programs.launch(program).wait(may_hang=True)
    story = f"{program}\n{job.gist}"
    assert job.marked() and not job.timed_out and not job.leftovers, story
    assert programs.overrun(program, job) <= programs.ALLOWED_OVERRUN, story
    assert not programs.wrong_culprits(program, job), story


@pytest.mark.parametrize("seed", LEGAL_SEEDS)
@pytest.mark.sampled
def test_a_legal_program_finishes(seed):
    check_legal(programs.generate(seed))


@needs_gloo_recorder
@pytest.mark.parametrize("seed", FAULTY_SEEDS)
@pytest.mark.sampled
def test_a_faulty_program_ends_in_time(seed):
    check_faulty(programs.inject_fault(programs.generate(seed)))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_a_program_and_its_faulty_version_on_nccl(seed):
    check_legal(program := programs.generate(seed, gpu=True))
    check_faulty(programs.inject_fault(program))
