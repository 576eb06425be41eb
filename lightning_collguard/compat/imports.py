"""Acting on a module once something else has imported it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_collguard.utils.log import warn_on_error


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with the module: now, or once something else has imported it."""
    if name in sys.modules:
        _attempt(action, sys.modules[name])
        return
    if _WAITER not in sys.meta_path:
        sys.meta_path.insert(0, _WAITER)
    _WAITER.actions.setdefault(name, []).append(action)


class _Waiter:
    """An import finder that finds nothing itself."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        actions = self.actions.pop(name)  # another finder may ask the whole list again
        try:
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        finally:
            self.actions[name] = actions
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, lambda: self.actions.pop(name, []))
        return spec


class _Loader:
    def __init__(self, own: Any, actions: Callable[[], list[Callable[[ModuleType], None]]]) -> None:
        self._own, self._actions = own, actions

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._own
        self._own.exec_module(module)
        for action in self._actions():
            _attempt(action, module)


_WAITER = _Waiter()


def _attempt(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    with warn_on_error(f"cannot make itself known to {module.__name__}"):
        action(module)
