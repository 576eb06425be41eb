"""After a fault, a surviving rank writes the last finished step, or says why it cannot."""

import pytest

from harness.recovering import Attempts, Fault

RESCUES = {
    "raised": (Fault("raise"), "raised", {}),
    "raised in backward on rank 0": (Fault("raise", rank=0, where="backward"), "raised", {}),
    "dead": (Fault("SIGKILL"), "dead", {"dropout": 0.0}),
    "rank 0 dead": (Fault("SIGKILL", rank=0), "dead", {"dropout": 0.0}),
    "stalled": (Fault("hang"), "stalled", {"stall_timeout": 2}),
    "frozen": (Fault("SIGSTOP"), "stalled", {"stall_timeout": 2, "dropout": 0.0}),
    "diverged": (Fault("diverge"), "diverged", {}),
    "accumulating": (Fault("raise", skip=1), "raised", {"accumulate": 3}),
    "two optimizers": (Fault("raise"), "raised", {"optimizers": 2}),
    "an epoch's first step": (Fault("raise", step=6), "raised", {"validates": True}),
    "in validation": (Fault("raise", step=6, where="validation"), "raised", {"validates": True}),
    "mixed precision": (Fault("raise"), "raised", {"precision": "bf16-mixed"}),
    "fsdp2 raised": (Fault("raise"), "raised", {"kind": "fsdp2"}),
    "fsdp2 stalled": (Fault("hang", rank=0, where="backward"), "stalled", {"kind": "fsdp2", "stall_timeout": 2}),
    "fsdp raised": (Fault("raise"), "raised", {"kind": "fsdp"}),
}


@pytest.mark.parametrize("name", RESCUES)
def test_a_fault_costs_no_finished_step(api, tmp_path, name):
    fault, kind, settings = RESCUES[name]
    attempts = Attempts(tmp_path, api=api, faults=[fault], **settings)
    job = attempts.run()
    kept = job.verdict(kind, [fault.rank])["kept"]
    step = fault.step * (settings.get("optimizers", 1) if api == "trainer" else 1)
    assert attempts.checkpoints() == [f"{step}-rescue"], job.gist
    assert (kept["step"], kept["steps_lost"]) == (step, 0), kept
    assert job.output.count("rescued step") == 1, job.gist
    is_lost = fault.what in ("SIGKILL", "SIGSTOP")
    resumed = attempts.goes_on_from(fault.step, buffers=not (is_lost and fault.rank == 0))
    assert ("reseeded" in resumed.output) == is_lost, resumed.gist
