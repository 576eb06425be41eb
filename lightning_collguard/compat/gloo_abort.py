"""Hearing that gloo is about to abort this process, which it does when a peer sends more data than was expected.

gloo throws on a thread of its own, where nothing catches the exception, so C++ calls its terminate handler.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable

import torch.distributed as dist

from lightning_collguard.compat.patches import Undo

_Handler = ctypes.CFUNCTYPE(None)
_EXCEPTION = b"N4gloo13EnforceNotMetE"
"""``gloo::EnforceNotMet``, as C++ names its type."""

_handlers: list[object] = []
"""Never freed, since another library may have kept one to call it later."""


def applies() -> bool:
    """Whether this is a gloo job on Linux. NCCL's watchdog must be able to abort a rank without waiting for the GIL."""
    return sys.platform == "linux" and dist.get_backend() in ("gloo", "cpu:gloo")


def before_abort(action: Callable[[], None]) -> Undo:
    """Run ``action`` on gloo's thread before such an abort. The other threads run on until it returns."""
    runtime = ctypes.CDLL("libstdc++.so.6")
    get_handler = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZSt13get_terminatev", runtime))
    set_handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("_ZSt13set_terminatePFvvE", runtime))
    # A std::type_info is a pointer to its virtual table, and then one to the type's name.
    thrown_type = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_char_p))(("__cxa_current_exception_type", runtime))
    previous = get_handler()
    active = True

    def on_terminate() -> None:
        try:
            if active and (thrown := thrown_type()) and thrown[1] == _EXCEPTION:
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
