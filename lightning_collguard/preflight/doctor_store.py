"""The doctor's ranks, and how they agree through the store. No call here outlasts its deadline."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from lightning_collguard.compat import launchers
from lightning_collguard.preflight.rendezvous import reach

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    rank: int
    world: int
    local_rank: int
    address: str
    port: int

    @classmethod
    def detect(cls) -> Launch | None:
        """``None`` outside a launcher. Raises ``ValueError`` for a launcher's variables that make no sense."""
        env = os.environ
        try:
            if "RANK" in env and "WORLD_SIZE" in env:
                launch = cls(
                    int(env["RANK"]),
                    int(env["WORLD_SIZE"]),
                    int(env.get("LOCAL_RANK", 0)),
                    env["MASTER_ADDR"],
                    int(env["MASTER_PORT"]),
                )
            elif (
                "SLURM_PROCID" in env
                and int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1))) > 1
                and _under_srun()
            ):
                launch = _from_slurm()
            else:
                return None
        except KeyError as error:
            raise ValueError(f"the launcher has set RANK or SLURM_PROCID, but not {error.args[0]}") from None
        if not 0 <= launch.rank < launch.world:
            raise ValueError(f"rank {launch.rank} is not one of {launch.world}")
        return launch


def _from_slurm() -> Launch:
    """The address and port are those that Lightning would choose."""
    from lightning.fabric.plugins.environments import SLURMEnvironment

    env = os.environ
    address = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(
        env.get("SLURM_NODELIST", "127.0.0.1")
    )
    port = env.get("MASTER_PORT") or int(env.get("SLURM_JOB_ID", "0")[-4:]) + 15000
    return Launch(
        int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"]), int(env.get("SLURM_LOCALID", 0)), address, int(port)
    )


def _under_srun() -> bool:
    """A batch script has the job's variables too, but is no step of it."""
    return "SLURM_STEP_ID" in os.environ or "SLURM_GTIDS" not in os.environ


def within(seconds: float, work: Callable[[], T]) -> T:
    """``work()``, or ``TimeoutError``. The work is then left running, so the process must end with ``os._exit``."""
    outcome: list[tuple[Any, BaseException | None]] = []

    def run() -> None:
        try:
            outcome.append((work(), None))
        except BaseException as error:
            outcome.append((None, error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    result, error = outcome[0] if outcome else (None, TimeoutError(f"no answer within {seconds:g} s"))
    if error is not None:
        raise error
    return cast(T, result)


class DoctorStore:
    """Raises ``OSError`` or ``RuntimeError`` where the store cannot be reached."""

    def __init__(self, launch: Launch, patience: float) -> None:
        self.launch, self._patience = launch, patience
        hosts = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        deadline = time.monotonic() + patience
        while not hosts and (trouble := reach(launch.address, launch.port, min(patience, 2.0))):
            if time.monotonic() > deadline:
                raise ConnectionError(trouble)
            time.sleep(0.25)
        settings: dict[str, Any] = {
            "is_master": hosts,
            "timeout": timedelta(seconds=patience),
            "wait_for_workers": False,
        }
        self._tcp = within(patience + 6, lambda: dist.TCPStore(launch.address, launch.port, **settings))
        self._prefix = f"collguard/doctor/{launchers.restart_count()}"

    def store_for_groups(self) -> Any:
        """On a connection of its own, which a group that hangs may block."""
        client = dist.TCPStore(
            self.launch.address,
            self.launch.port,
            is_master=False,
            timeout=timedelta(seconds=3 * self._patience),
            wait_for_workers=False,
        )
        return dist.PrefixStore(f"{self._prefix}/groups", client)

    def post(self, step: str, value: Any) -> None:
        within(self._patience, lambda: self._tcp.set(f"{self._prefix}/{step}/{self.launch.rank}", json.dumps(value)))

    def read(self, step: str, ranks: Iterable[int], seconds: float) -> dict[int, Any]:
        """What those of ``ranks`` post in time."""
        keys, deadline = {rank: f"{self._prefix}/{step}/{rank}" for rank in ranks}, time.monotonic() + seconds

        def poll() -> dict[int, Any]:
            found: dict[int, Any] = {}
            while True:
                for rank, key in keys.items():
                    if rank not in found and self._tcp.check([key]):
                        found[rank] = json.loads(self._tcp.get(key))
                if len(found) == len(keys) or time.monotonic() > deadline:
                    return dict(sorted(found.items()))
                time.sleep(0.02)

        return within(seconds + self._patience, poll)
