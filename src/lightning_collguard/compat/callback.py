"""The base of this package's callbacks: a ``Callback`` to each Trainer that is imported, now or later."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

from lightning_collguard.compat import families
from lightning_collguard.compat.imports import when_imported

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = families.in_use(families.TRAINERS, "callbacks").Callback


class AnyCallback(Callback):
    pass


def _adopt(callbacks: ModuleType) -> None:
    if callbacks.Callback not in AnyCallback.__bases__:
        AnyCallback.__bases__ += (callbacks.Callback,)


for _package in families.TRAINERS:
    when_imported(f"{_package}.callbacks", _adopt)
