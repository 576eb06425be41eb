"""The base of this package's callbacks: a ``Callback`` to each Trainer that is imported, now or later."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_collguard.compat import lightning_packages
from lightning_collguard.compat.imports import when_imported

_GUESSED = not {"lightning", "lightning_fabric"} & sys.modules.keys()

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = lightning_packages.in_use(lightning_packages.TRAINERS, "callbacks").Callback


class AnyCallback(Callback):
    pass


def _adopt(callbacks: ModuleType) -> None:
    """The program's own choice goes first, or the other's empty hooks would hide those of a class that it mixes in."""
    known, new = AnyCallback.__bases__, (callbacks.Callback,)
    if new[0] not in known:
        AnyCallback.__bases__ = new + known if _GUESSED else known + new


for _package in lightning_packages.TRAINERS:
    when_imported(f"{_package}.callbacks", _adopt)
