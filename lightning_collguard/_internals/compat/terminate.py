"""Runs a function when a C++ exception which nothing catches is about to abort this process.

gloo throws one when a peer sends more data than was expected, and NCCL's watchdog does after a CUDA error.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from lightning_collguard._internals.compat.patches import Undo

GLOO_MISMATCH = b"N4gloo13EnforceNotMetE"
"""``gloo::EnforceNotMet``, as C++ names its type."""

_Handler = ctypes.CFUNCTYPE(None)
_handlers: list[object] = []
"""Never freed, since another library may have kept one to call it later."""


def before_abort(action: Callable[[], None], exception: bytes | None = None) -> Undo:
    """Run ``action`` on the thread that aborts, on Linux. It needs the GIL, and other threads run on until it returns.

    Args:
        action: What to do first.
        exception: The only type of exception for which to do it; by default any.
    """
    runtime = ctypes.CDLL("libstdc++.so.6")
    get_handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZSt13get_terminatev", runtime))
    set_handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("_ZSt13set_terminatePFvvE", runtime))
    # A std::type_info is a pointer to its virtual table, and then one to the type's name.
    thrown_type = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_char_p))(("__cxa_current_exception_type", runtime))
    previous = get_handler()
    active = True

    def on_terminate() -> None:
        try:
            if active and (exception is None or ((thrown := thrown_type()) and thrown[1] == exception)):
                action()
        finally:
            _Handler(previous)()

    def undo() -> None:
        nonlocal active
        active = False
        if get_handler() == address:
            set_handler(previous)

    handler = _Handler(on_terminate)
    _handlers.append(handler)
    address = ctypes.cast(handler, ctypes.c_void_p).value
    set_handler(address)
    return undo
