"""Reaches a Trainer earlier than a callback's first hook, by which time Lightning has opened the loggers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from lightning_collguard.compat import lightning_packages
from lightning_collguard.compat.patches import wrap


def follow_trainers(on_made: Callable[[Any], None], around_fit: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """From now on, call ``on_made`` with each new Trainer, and run each ``fit`` through ``around_fit``."""
    for package in lightning_packages.TRAINERS:
        if trainer_class := getattr(sys.modules.get(package), "Trainer", None):
            _patch(trainer_class, on_made, around_fit)


@functools.cache
def _patch(cls: type, on_made: Callable[[Any], None], around_fit: Callable[[Any, Callable[[], Any]], Any]) -> None:
    def made(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        on_made(trainer)

    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        return around_fit(trainer, functools.partial(original, trainer, *args, **kwargs))

    wrap(cls, "__init__", made)
    wrap(cls, "fit", fit)
