"""Keeps ``torch.compile`` from tracing the guard's own code.

Inside a compiled call, Dynamo compiles each frame that is entered from code that it skips, such as FSDP's. So it
would trace the guard's wrapper around a collective, which ends in a segmentation fault on torch 2.11.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

from lightning_collguard._internals.compat.frames import current_frames

_PACKAGE = __name__.partition(".")[0]
_PACKAGE_FOLDER = os.path.join(sys.modules[_PACKAGE].__path__[0], "")
_COMPILERS = ("torch._dynamo.convert_frame", "torch._inductor.compile_fx")


@functools.cache
def skip_guard_frames() -> None:
    """Mark every function of the guard's imported modules as one that Dynamo skips. This cannot be undone.

    They then run as plain Python, and what they call is compiled as it would be without them.
    ``torch.compiler.disable`` would not do, because it breaks a graph that calls through a wrapper.
    """
    from torch._dynamo.eval_frame import skip_code

    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == _PACKAGE]
    values = {id(value): value for module in modules for value in list(vars(module).values())}  # each only once
    for code in _own_code(values.values()):
        skip_code(code)


def some_thread_compiles() -> bool:
    """Whether any thread is inside the compiler. A backward pass is compiled on a thread of autograd's."""
    return any(
        frame.f_globals.get("__name__") in _COMPILERS
        for innermost in current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )


def _own_code(values: Iterable[object]) -> Iterator[CodeType]:
    """Yield the code of the guard's functions, methods and properties among ``values``, with what is nested in it."""
    for value in values:
        if isinstance(value, CodeType):
            if value.co_filename.startswith(_PACKAGE_FOLDER):
                yield value
                yield from _own_code(value.co_consts)
        elif isinstance(value, FunctionType | staticmethod | classmethod):
            yield from _own_code([getattr(inspect.unwrap(value), "__code__", None)])  # type: ignore[arg-type]
        elif isinstance(value, property):
            yield from _own_code([value.fget])
        elif isinstance(value, type) and value.__module__.partition(".")[0] == _PACKAGE:
            yield from _own_code(member for member in vars(value).values() if not isinstance(member, type))
