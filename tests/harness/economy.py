"""Removes costs that thousands of tiny Trainer runs would pay again and again, and that no test is about."""

import ctypes
import functools
import gc
import sys
import weakref
from contextlib import suppress
from types import SimpleNamespace

from lightning.fabric.utilities import registry
from torch.utils.data import DataLoader

_modules_at_freeze = 0


def prepare():
    """Call this before making a Trainer or a loader."""
    global _modules_at_freeze
    # Each new Trainer reads the metadata of every installed package, to look for callbacks.
    if hasattr(registry, "entry_points") and not hasattr(registry.entry_points, "cache_info"):
        registry.entry_points = functools.cache(registry.entry_points)
        for package in ("fabric", "pytorch"):  # now, or each forked rank would
            registry.entry_points(group=f"lightning.{package}.callbacks_factory")
    # A full collection walks all that was imported, and in a forked worker copies those pages. litdata forces many.
    if len(sys.modules) > _modules_at_freeze + 50:
        _modules_at_freeze = len(sys.modules)
        gc.collect()
        gc.freeze()


def skip_finalizers_at_exit():
    """Spare each forked rank the unregistering of all operators that torch has registered so far."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False


def skip_native_teardown():
    """End this process once Python has shut down. torch's C++ destructors would take longer than most tests' jobs."""
    with suppress(AttributeError):  # only glibc has on_exit, which passes the exit code on
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


def keep_frozen(module):
    """Keep ``module`` from undoing the freeze. litdata would, after each pass with workers."""
    module.gc = SimpleNamespace(**{**vars(gc), "freeze": lambda: None, "unfreeze": lambda: None})
    prepare()


def stop_workers(loaders):
    """Stop persistent workers now. The garbage collector may close their queues first, and then waits 5 s for each."""
    for outer in loaders:
        loader = getattr(outer, "pipeline", [outer])[0]  # webdataset's WebLoader
        if isinstance(loader, DataLoader) and hasattr(loader._iterator, "_shutdown_workers"):
            loader._iterator._shutdown_workers()
            loader._iterator = None
