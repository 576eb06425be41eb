"""Lightning comes under two sets of names, whose classes do not mix. This package follows whichever is imported.

Importing the other one would not be harmless: it takes over the logger of Lightning's rank-zero messages.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from lightning_collguard.compat.imports import when_imported

TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")


def in_use(packages: tuple[str, str], module: str) -> Any:
    """That module of ``lightning``, unless the program has imported only the standalone packages."""
    standalone = "lightning" not in sys.modules and FABRICS[1] in sys.modules and importlib.util.find_spec(packages[1])
    return importlib.import_module(f"{packages[bool(standalone)]}.{module}")


def name_strategies(wrap: Callable[[Any], Any]) -> None:
    """Make ``"collguard_ddp"`` mean ``wrap`` of what ``"ddp"`` means, and so on. This imports no Lightning."""

    def register(attribute: str, strategies: ModuleType) -> None:
        registry = getattr(strategies, attribute)
        for name in [name for name in registry if name.startswith(("ddp", "fsdp", "deepspeed"))]:
            make = partial(lambda name: wrap(registry.get(name)), name)
            registry.register(f"collguard_{name}", make, f"{name}, guarded", override=True)

    for packages, attribute in ((TRAINERS, "StrategyRegistry"), (FABRICS, "STRATEGY_REGISTRY")):
        for package in packages:
            when_imported(f"{package}.strategies", partial(register, attribute))
