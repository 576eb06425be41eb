"""Reads this process's rank, and its job's size and address, from the variables that torchrun or srun has set."""

from __future__ import annotations

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """Holds this process's place in a job that a launcher has started."""

    rank: int
    world_size: int
    local_rank: int
    address: str
    """The host of the job's store."""
    port: int

    @classmethod
    def detect(cls) -> Launch | None:
        """Return ``None`` outside a launcher. Raises ``ValueError`` if the launcher's variables make no sense."""
        try:
            if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
                launch = _from_torchrun()
            elif _is_srun_task():
                launch = _from_slurm()
            else:
                return None
        except KeyError as error:
            raise ValueError(f"the launcher has set RANK or SLURM_PROCID, but not {error.args[0]}") from None
        if not 0 <= launch.rank < launch.world_size:
            raise ValueError(f"rank {launch.rank} is not one of {launch.world_size}")
        return launch


def _from_torchrun() -> Launch:
    # Not TorchElasticEnvironment, which makes up an address where none is set. The doctor should report that.
    return Launch(
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        address=os.environ["MASTER_ADDR"],
        port=int(os.environ["MASTER_PORT"]),
    )


def _from_slurm() -> Launch:
    """Ask Lightning, so that the doctor tries the address and port that the job would use."""
    from lightning.fabric.plugins.environments import SLURMEnvironment  # takes seconds, so only where it is needed

    class AnyLayout(SLURMEnvironment):
        def __init__(self) -> None:
            """Skip Lightning's check for ``--ntasks-per-node``, which the doctor does not need."""

    slurm = AnyLayout()
    local_rank = slurm.local_rank() if "SLURM_LOCALID" in os.environ else 0
    return Launch(slurm.global_rank(), slurm.world_size(), local_rank, slurm.main_address, slurm.main_port)


def _is_srun_task() -> bool:
    """Whether this is one of several tasks of an ``srun``.

    ``SLURMEnvironment.detect`` is also true in a batch script, which has the job's variables but is one process.
    """
    if "SLURM_PROCID" not in os.environ:
        return False
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS", 1)))
    is_batch_script = "SLURM_GTIDS" in os.environ and "SLURM_STEP_ID" not in os.environ
    return tasks > 1 and not is_batch_script
