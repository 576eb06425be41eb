"""Notices a save hook that prints or writes files. Calling it for each snapshot would do that far too often."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class HookOutput:
    """Watches the hooks of one save. It sees nothing on a system that does not count each thread's writes."""

    def __init__(self) -> None:
        self.noisy_hook = ""
        self.has_raised = False

    @contextmanager
    def watch(self, hook: str) -> Iterator[None]:
        """Note ``hook`` as noisy if this thread writes anything during the block."""
        before = _bytes_written()
        self.has_raised = True
        yield
        self.has_raised = False
        if _bytes_written() != before:
            self.noisy_hook = self.noisy_hook or hook


def _bytes_written() -> str:
    """Return the kernel's count of this thread's writes to files, pipes and terminals. It leaves out ``send``."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        sys.stderr.flush()
    with suppress(OSError, IndexError):
        return Path("/proc/thread-self/io").read_text().splitlines()[1]
    return ""
