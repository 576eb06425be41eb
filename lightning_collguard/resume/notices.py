"""Tells the user, once for the whole job, why a resume is not exact or could not be checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from lightning_collguard._internals.store.gather import StoreGather

ORDER_CHANGED = "order"
ENDED_EARLY = "short"
"""Two topics that follow from most other causes."""

_TOPIC_LENGTH = 40
"""Reasons that begin alike for this many characters are one topic, so that the ranks give one warning for them."""


class Notices:
    """Logs each topic on the first rank that raises it, and leaves out what an earlier warning has explained."""

    def __init__(self, gather: Callable[[], StoreGather]) -> None:
        self._gather = gather
        self._has_warned = False

    def inexact(self, topic: str, reason: str) -> None:
        """Warn that the resume is not exact. ``reason`` gives the cause, and the fix if there is one."""
        if self._has_warned and topic in (ORDER_CHANGED, ENDED_EARLY):
            return
        self._has_warned = True
        self._gather().log_once(topic, f"warning: this resume is not exact: {reason}.")

    def all_inexact(self, reasons: Iterable[str | None]) -> None:
        """Warn of each of ``reasons`` that is not ``None``."""
        for reason in filter(None, reasons):
            self.inexact(reason[:_TOPIC_LENGTH], reason)

    def unchecked(self, reason: str) -> None:
        """Warn that the resumed batches could not be compared with the checkpoint's record."""
        if not self._has_warned:
            self._gather().log_once("unchecked", f"warning: this resume could not be checked: {reason}.")
