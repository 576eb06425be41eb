"""Makes reversible changes to other packages' objects."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_collguard._internals.utils.log import warn_on_error

Undo = Callable[[], None]


class PatchSet:
    """Installs and undoes patches that share one lifetime. ``docs/architecture.md`` lists each by its name here."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._undo = ExitStack()

    def add(self, name: str, warning: str, install: Callable[[], Undo]) -> bool:
        """Install a patch, and return whether that worked. If it fails, log ``warning``, which says what is lost."""
        with warn_on_error(warning):
            self._undo.callback(install())
            self.names.append(name)
            return True
        return False

    def undo(self) -> None:
        """Undo every patch, the latest first. The set can then be filled again."""
        self.names.clear()
        with warn_on_error("cannot undo one of the guard's patches"):
            self._undo.close()


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Undo:
    """Route calls of ``owner.name`` through ``around(original, *args, **kwargs)``, until the result is called."""
    original = getattr(owner, name)
    inherited = name not in vars(owner)
    active = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False  # someone may have wrapped our wrapper since; then it has to stay, doing nothing
        if vars(owner).get(name) is wrapper:
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    setattr(owner, name, wrapper)
    return undo


def mix_into(instance: object, mixin: type) -> Undo:
    """Make ``instance`` an instance of a subclass of its class that has ``mixin``'s methods.

    Lightning rejects proxies, and methods patched onto an instance vanish under spawn; a subclass has neither problem.
    """
    base: Any = type(instance)
    if mixin in base.__mro__:
        return lambda: None
    instance.__class__ = mixed_class(mixin, base)
    return lambda: setattr(instance, "__class__", base)


@functools.cache
def mixed_class(mixin: type, base: Any) -> type:
    """Return a subclass of ``base`` with ``mixin``'s methods and ``base``'s name, whose instances can be pickled."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and this one has its base's name.
        make, arguments, *rest = base.__reduce_ex__(self, max(protocol, 2))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return (_blank, (mixin, base, *arguments[1:]), *rest)
        return (make, arguments, *rest)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base)(base.__name__, (mixin, base), {**names, "__reduce_ex__": __reduce_ex__})


def _blank(mixin: type, base: type, *arguments: Any) -> Any:
    cls: Any = mixed_class(mixin, base)
    return cls.__new__(cls, *arguments)
