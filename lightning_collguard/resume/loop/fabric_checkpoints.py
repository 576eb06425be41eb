"""Makes ``Fabric.load`` restore a ``ResumableLoader`` in place, from a sharded checkpoint too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_collguard._internals.compat import lightning_packages
from lightning_collguard._internals.compat.imports import when_imported
from lightning_collguard._internals.compat.patches import wrap


@functools.cache
def load_in_place(cls: type[Any]) -> None:
    """Make ``Fabric.load`` call ``load_state_dict`` on instances of ``cls``, for every kind of checkpoint.

    From a sharded checkpoint, Fabric puts the saved dict in the object's place in ``state``, and leaves the object as
    it was. This patch stays for good, and changes nothing for other classes.
    """

    def load(
        original: Callable[..., Any], fabric: object, path: object, state: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        ours = {key: value for key, value in state.items() if isinstance(value, cls)} if isinstance(state, dict) else {}
        remainder = original(fabric, path, state, *args, **kwargs)
        for key, instance in ours.items():
            saved = state[key]
            if saved is not instance:
                state[key] = instance
                instance.load_state_dict(saved)
        return remainder

    def patch(module: ModuleType) -> None:
        wrap(module.Fabric, "load", load)

    for package in lightning_packages.FABRICS:
        when_imported(f"{package}.fabric", patch)
