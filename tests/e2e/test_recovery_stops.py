"""A signal or a time limit costs no step: all ranks save at one boundary, and exit with code 85."""

import pytest

from harness.recovering import Attempts, Fault

STOPPED = 85


def stop(attempts, **changes):
    """Run an attempt that stops in order, and return the step that it saved."""
    job = attempts.run(**changes)
    assert job.codes == [STOPPED] * len(job.codes) and not job.leftovers, f"{job.codes}\n{job.gist}"
    assert not job.incidents and "Traceback" not in job.output and "warning" not in job.output, job.gist
    assert job.output.count("stopping for") == 1, job.gist
    return int(attempts.checkpoints()[-1].partition("-")[0])


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        (Fault("SIGTERM"), {}),
        (Fault("SIGUSR1", rank=0, where="backward"), {}),
        (Fault("group", rank=None), {"workers": 1}),
        (Fault("twice", where="update"), {}),
        (Fault("SIGTERM", skip=1), {"accumulate": 3}),
        (Fault("SIGTERM", where="updated"), {"optimizers": 2}),
        (Fault("SIGTERM", step=5), {"validates": True}),
        (Fault("SIGTERM", step=6, where="validation"), {"validates": True}),
        (Fault("SIGTERM", rank=0, where="save"), {"recovery": {"every": 4}}),
        (Fault("SIGTERM"), {"kind": "fsdp2"}),
    ],
    ids=str,
)
def test_a_signal_costs_no_step(api, tmp_path, fault, settings):
    attempts = Attempts(tmp_path, api=api, faults=[fault], **settings)
    saved = stop(attempts) // (settings.get("optimizers", 1) if api == "trainer" else 1)
    assert saved >= fault.step + (fault.where not in ("validation", "save"))
    assert "not exact" not in attempts.goes_on_from(saved).output


def test_without_recovery_a_signal_leaves_no_checkpoint(api, tmp_path):
    attempts = Attempts(tmp_path, api=api, faults=[Fault("SIGTERM")], protected=False)
    assert STOPPED not in attempts.run().codes
    assert not list(tmp_path.rglob("*.ckpt"))
