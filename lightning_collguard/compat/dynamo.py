"""Keeping ``torch.compile`` out of the guard's own code.

Inside a compiled call, Dynamo compiles each frame that is entered from code that it leaves alone, such as FSDP's.
It would so trace our wrapper around a collective, which ends in a segmentation fault on torch 2.11.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

_PACKAGE = __name__.partition(".")[0]
_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def pass_over_guard() -> None:
    """Our frames then run as plain Python, and what they call is compiled as it would be without them.

    ``torch.compiler.disable`` would not do: it breaks a graph that calls through a wrapper, and this does not.
    """
    from torch._dynamo.eval_frame import skip_code

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == _PACKAGE:
            for code in _codes(list(vars(module).values())):
                skip_code(code)


def _codes(values: Iterable[object]) -> Iterator[CodeType]:
    for value in values:
        if isinstance(value, CodeType):
            if value.co_filename.startswith(_FOLDER):
                yield value
                yield from _codes(value.co_consts)
        elif isinstance(value, FunctionType | staticmethod | classmethod):
            yield from _codes([getattr(inspect.unwrap(value), "__code__", None)])  # type: ignore[arg-type]
        elif isinstance(value, property):
            yield from _codes([value.fget])
        elif isinstance(value, type) and value.__module__.partition(".")[0] == _PACKAGE:
            yield from _codes(member for member in vars(value).values() if not isinstance(member, type))
