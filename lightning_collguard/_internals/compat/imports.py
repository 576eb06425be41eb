"""Runs code when another package's module is imported, without importing it."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import wrapt

from lightning_collguard._internals.utils.log import warn_on_error


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with the module ``name``: now if it has been imported, or else just after it is.

    If ``action`` raises, that is logged and the import succeeds. The first call adds wrapt's finder to
    ``sys.meta_path``, where it stays.
    """

    def hook(module: ModuleType) -> None:
        with warn_on_error(f"cannot make itself known to {module.__name__}"):
            action(module)

    wrapt.register_post_import_hook(hook, name)
