"""Defines the base class of this package's callbacks, which works with both ``lightning`` and ``pytorch_lightning``.

Each has its own ``Callback`` class, and its Trainer rejects the other's. So when the second one is imported, its
``Callback`` is added to the bases of :class:`AnyCallback`.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_collguard._internals.compat import lightning_packages
from lightning_collguard._internals.compat.imports import when_imported

_FIRST_BASE_IS_A_GUESS = "lightning" not in sys.modules and "lightning_fabric" not in sys.modules
"""The program had imported neither package yet, so the one that it imports later is the one that it uses."""

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = lightning_packages.in_use(lightning_packages.TRAINERS, "callbacks").Callback


class AnyCallback(Callback):
    """Derives from the ``Callback`` of each Lightning package that is imported, now or later."""


def _add_base(callbacks: ModuleType) -> None:
    bases = AnyCallback.__bases__
    if callbacks.Callback in bases:
        return
    # The program's own package must come first. Otherwise, in a subclass that mixes in another of the program's
    # callbacks, the other package's empty hooks would hide that callback's.
    if _FIRST_BASE_IS_A_GUESS:
        AnyCallback.__bases__ = (callbacks.Callback, *bases)
    else:
        AnyCallback.__bases__ = (*bases, callbacks.Callback)


for _package in lightning_packages.TRAINERS:
    when_imported(f"{_package}.callbacks", _add_base)
