"""Follows whichever Lightning the program uses: ``lightning``, or ``pytorch_lightning`` with ``lightning_fabric``.

Their classes do not mix, and importing the other one does harm: it takes over the logger of rank-zero messages.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

from lightning_collguard._internals.compat.imports import when_imported


class PackageNames(NamedTuple):
    """Holds the two names under which one part of Lightning is published."""

    unified: str
    standalone: str


TRAINERS = PackageNames("lightning.pytorch", "pytorch_lightning")
FABRICS = PackageNames("lightning.fabric", "lightning_fabric")

_GUARDED_STRATEGIES = ("ddp", "fsdp", "deepspeed")
"""Prefixes of the registered names that get a guarded twin."""


def in_use(packages: PackageNames, module: str) -> ModuleType:
    """Import ``module`` from the unified package, unless the program has imported only the standalone ones."""
    # pytorch_lightning imports lightning_fabric, so this covers both.
    only_standalone = FABRICS.standalone in sys.modules and "lightning" not in sys.modules
    if only_standalone and importlib.util.find_spec(packages.standalone):
        return importlib.import_module(f"{packages.standalone}.{module}")
    return importlib.import_module(f"{packages.unified}.{module}")


def register_guarded_strategies(wrap: Callable[[object], object]) -> None:
    """Register ``"collguard_ddp"`` as ``wrap`` of the strategy ``"ddp"``, and likewise for the others.

    This imports no Lightning. Each package's registry gets the names when the program imports it.
    """

    def register(registry_name: str, strategies: ModuleType) -> None:
        registry = getattr(strategies, registry_name)

        def make(name: str) -> object:
            return wrap(registry.get(name))

        for name in list(registry):
            if name.startswith(_GUARDED_STRATEGIES):
                registry.register(f"collguard_{name}", partial(make, name), f"{name}, guarded", override=True)

    for packages, registry_name in ((TRAINERS, "StrategyRegistry"), (FABRICS, "STRATEGY_REGISTRY")):
        for package in packages:
            when_imported(f"{package}.strategies", partial(register, registry_name))
