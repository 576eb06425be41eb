"""Notices a save hook that prints or writes files. Calling it for each snapshot would do that far too often."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class HookOutput:
    """Watches the hooks of a rank's saves. It sees nothing on a system that does not count each thread's writes.

    A hook is noisy once it has written in two saves in a row. One write proves nothing: a signal's handler, a first
    import or a finalizer may write on the same thread.
    """

    def __init__(self) -> None:
        self.has_raised = False
        self._writers: set[str] = set()
        self._earlier_writers: set[str] = set()

    @property
    def noisy_hook(self) -> str:
        """The name of a hook that has written in this save and in the one before; empty if none has."""
        return min(self._writers & self._earlier_writers, default="")

    def begin_save(self) -> None:
        self.has_raised = False
        self._earlier_writers, self._writers = self._writers, set()

    @contextmanager
    def watch(self, hook: str) -> Iterator[None]:
        """Note whether this thread writes anything during the block, which runs ``hook``."""
        before = _bytes_written()
        self.has_raised = True
        yield
        self.has_raised = False
        if _bytes_written() != before:
            self._writers.add(hook)


def _bytes_written() -> str:
    """Return the kernel's count of this thread's writes to files, pipes and terminals. It leaves out ``send``."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError, IndexError):
        return Path("/proc/thread-self/io").read_text().splitlines()[1]
    return ""
