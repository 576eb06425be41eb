"""Choose when to take a fingerprint, so that the ranks choose the same points without communicating."""

from __future__ import annotations

SHARE = 0.0001
"""Each schedule may take this share of the training thread's time, once its first points have passed."""


class Schedule:
    """Picks multiples of a power of two, further and further apart until they are rare and cheap.

    Each rank goes by its own clock, so their strides can differ. The multiples of the longest are still common to all.

    Args:
        world_size: The number of ranks. The leader of a large job gets fewer fingerprints to read.
        dense: Every count up to this one is picked. After that, half as many in each doubling.
    """

    def __init__(self, world_size: int, dense: int = 4) -> None:
        self.stride = 1
        """A count is due if it is a multiple of this."""
        self._dense = dense
        self._shortest_gap = max(10.0, world_size / 16)
        self._taken_at: float | None = None

    def took(self, count: int, now: float, cost: float) -> None:
        """Note that the point at ``count`` was taken, which cost ``cost`` seconds."""
        gap = 0.0 if self._taken_at is None else now - self._taken_at
        wanted = max(self._shortest_gap, cost / SHARE)
        self._taken_at = now
        if gap < wanted and count >= self._dense * self.stride and not count % (2 * self.stride):
            self.stride *= 2
        elif gap > 4 * wanted and self.stride > 1:
            self.stride //= 2
