"""Reading a launcher's variables."""

import os

import pytest

from lightning_collguard.guarding.preflight.launch import Launch

TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}
SLURM = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_LOCALID": "1", "SLURM_GTIDS": "2,3"}
SRUN = {**SLURM, "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "120007", "SLURM_NODELIST": "node[5-6]"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (SLURM, None),
        (TORCHRUN, Launch(3, 4, 1, "node-a", 29500)),
        (SRUN, Launch(3, 4, 1, "node5", 15007)),
        ({**SRUN, "MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}, Launch(3, 4, 1, "node-a", 29500)),
    ],
    ids=["no launcher", "batch script", "torchrun", "srun", "srun with an address"],
)
def test_detect(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    assert Launch.detect() == expected


@pytest.mark.parametrize(
    ("variables", "said"),
    [({"RANK": "0", "WORLD_SIZE": "2"}, "not MASTER_ADDR"), ({**TORCHRUN, "RANK": "4"}, "not one of 4")],
)
def test_variables_that_make_no_sense_are_named(variables, said, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.raises(ValueError, match=said):
        Launch.detect()
