"""The strategy names that start with ``collguard_``."""

import lightning as L
import pytest

from lightning_collguard import guard


@pytest.mark.parametrize("name", ["ddp", "ddp_spawn", "ddp_find_unused_parameters_true", "fsdp", "fsdp_cpu_offload"])
@pytest.mark.parametrize(
    "registry", [L.fabric.strategies.STRATEGY_REGISTRY, L.pytorch.strategies.StrategyRegistry], ids=["fabric", "pl"]
)
def test_a_strategy_name_gives_that_strategy_guarded(registry, name):
    if name not in registry:
        pytest.skip("this Lightning has no such strategy")
    named, plain = registry.get(f"collguard_{name}"), registry.get(name)
    assert type(named) is not type(plain) and type(named) is type(guard(plain))
    for setting in ("_start_method", "_ddp_kwargs", "cpu_offload"):
        assert getattr(named, setting, None) == getattr(plain, setting, None)
