"""Slow jobs survive. Stuck jobs explain themselves in seconds. Resumes are exact."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lightning_collguard._internals.compat import lightning_packages as _lightning_packages

if TYPE_CHECKING:
    from lightning_collguard.guarding.callback import CollGuard
    from lightning_collguard.guarding.gathers import full_state_dict, full_tensor
    from lightning_collguard.guarding.phases import phase
    from lightning_collguard.guarding.strategy import guard
    from lightning_collguard.recovery.fabric.recover import recover
    from lightning_collguard.recovery.trainer.callback import Recovery
    from lightning_collguard.resume.even_loader import even_batches
    from lightning_collguard.resume.loop.fast_forward import fast_forward
    from lightning_collguard.resume.loop.resumable_loader import ResumableLoader
    from lightning_collguard.resume.trainer.callback import ExactResume
    from lightning_collguard.stragglers.skew import RankSkew

__version__ = "0.2.0"
__all__ = [
    "CollGuard",
    "ExactResume",
    "RankSkew",
    "Recovery",
    "ResumableLoader",
    "even_batches",
    "fast_forward",
    "full_state_dict",
    "full_tensor",
    "guard",
    "phase",
    "recover",
]

# Imported on first use, so that the commands that only read reports start without torch.
_MODULES = {
    "CollGuard": "guarding.callback",
    "ExactResume": "resume.trainer.callback",
    "RankSkew": "stragglers.skew",
    "Recovery": "recovery.trainer.callback",
    "ResumableLoader": "resume.loop.resumable_loader",
    "even_batches": "resume.even_loader",
    "fast_forward": "resume.loop.fast_forward",
    "full_state_dict": "guarding.gathers",
    "full_tensor": "guarding.gathers",
    "guard": "guarding.strategy",
    "phase": "guarding.phases",
    "recover": "recovery.fabric.recover",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_lightning_packages.register_guarded_strategies(lambda strategy: __getattr__("guard")(strategy))
