"""Parsing source code without breaking a parse on another thread.

Python 3.11.5 to 3.11.7 keep one count of depth for all calls of ``ast.parse`` (CPython issue 106905). If a garbage
collection interrupts a call, and another thread parses meanwhile, the first call raises ``SystemError``. A training
thread makes such calls when it imports parts of torch.
"""

from __future__ import annotations

import ast
import gc
import sys
import threading
import time
from concurrent.futures import Future

SHARES_DEPTH = (3, 11) <= sys.version_info < (3, 11, 8)
"""Whether this Python may have the bug. Debian 12's has it, though it calls itself 3.11.2."""

_ATTEMPTS = 100
_PAUSE = 0.002


def parse(text: str) -> ast.Module:
    """Return ``ast.parse(text)``, at a moment when no other thread is in the middle of a parse.

    Only a collection can interrupt a parse, and collections never overlap, so this parses inside one of its own.
    One collection that outlasts every attempt is taken for a stuck finalizer, which must not hold up a verdict.

    Raises:
        TimeoutError: Other threads went from one collection to the next, and no such moment came.
    """
    if not (SHARES_DEPTH and gc.isenabled()):
        return ast.parse(text)
    thread = threading.get_ident()
    tree: Future[ast.Module] = Future()

    def on_gc(stage: str, info: object) -> None:
        if threading.get_ident() == thread and not tree.done():
            try:
                tree.set_result(ast.parse(text))
            except Exception as error:  # Python would only print it
                tree.set_exception(error)

    collections_before = gc.get_stats()
    gc.callbacks.append(on_gc)
    try:
        for _ in range(_ATTEMPTS):
            gc.collect(0)  # does nothing while another collection is under way
            if tree.done():
                break
            time.sleep(_PAUSE)
    finally:
        gc.callbacks.remove(on_gc)
    if tree.done():
        return tree.result()
    if gc.get_stats() == collections_before:
        return ast.parse(text)
    raise TimeoutError("another thread may be parsing")
