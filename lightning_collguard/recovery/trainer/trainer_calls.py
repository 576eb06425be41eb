"""Reaches a Trainer earlier than a callback's first hook, by which time Lightning has opened the loggers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from lightning_collguard._internals.compat import lightning_packages
from lightning_collguard._internals.compat.patches import wrap


def follow_trainers(on_made: Callable[[Any], None], around_fit: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """From now on, call ``on_made`` with each new Trainer, and run each ``fit`` through ``around_fit``."""
    for package in lightning_packages.TRAINERS:
        if package in sys.modules and hasattr(sys.modules[package], "Trainer"):
            _patch(package, on_made, around_fit)


@functools.cache
def _patch(package: str, on_made: Callable[[Any], None], around_fit: Callable[[Any, Callable[[], Any]], Any]) -> None:
    def made(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        on_made(trainer)

    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return around_fit(trainer, functools.partial(original, trainer, *args, **kwargs))

    # This is the last call in Trainer.__init__, so it is also reached by a Trainer that is already being made.
    wrap(sys.modules[f"{package}.trainer.setup"], "_init_debugging_flags", made)
    wrap(sys.modules[package].Trainer, "fit", fit)
