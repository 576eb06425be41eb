"""Tells a hand-written loop's epochs from its other passes over the loader, such as a look at the first batch."""

from __future__ import annotations

from collections.abc import Callable


class PassCounter:
    """Counts the passes over one loader. Under ``recover``, a pass with no update is *idle*, and is no epoch.

    The idle passes between ``recover`` and the first update are the *opening* ones. A resumed script makes them again.
    """

    def __init__(self) -> None:
        self.number = 0
        """The pass that is under way, or else the next. Fabric gives this to the sampler's ``set_epoch``."""
        self.opening = (0, 0)
        """How many opening passes came before the loop first read its epoch, and how many after."""
        self.count_updates: Callable[[], int] | None = None
        """``recover`` sets this."""
        self._idle = 0
        """How many passes before the latest were idle."""
        self._updates_at_start: int | None = None
        """When the latest pass began; ``None`` if it is not to be judged by its updates."""
        self._is_known_idle = self._is_over = self._began_after_read = False
        self._was_read = self._was_loaded = False
        self._loaded_epoch: int | None = None
        """While the opening passes are made again."""
        self._opening_left = 0

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next."""
        return self.number - self.idle() if self._loaded_epoch is None else self._loaded_epoch

    @property
    def has_trained_in_this_pass(self) -> bool:
        return self._updates_at_start is not None and not self._latest_is_idle()

    @property
    def was_an_epoch(self) -> bool:
        """Whether the latest pass has had an update, in this process or before a resume."""
        return not self._latest_is_idle()

    def idle(self) -> int:
        """Return how many of the passes before :attr:`number` were idle."""
        return self._idle + (self._is_over and self._latest_is_idle())

    def on_read(self, *, was_left: bool) -> None:
        """Note that the loop has asked for its epoch. A pass that it had left before it first asks was no epoch."""
        if not self._was_read:
            self._is_known_idle |= was_left and self.count_updates is None and not self._was_loaded
            self._opening_left = min(self._opening_left, self.opening[1])
        self._was_read = True

    def begin(self, *, last_was_left: bool) -> None:
        updates = self.count_updates() if self.count_updates else None
        self.number += last_was_left
        self._idle += self._latest_is_idle()
        if updates == self._updates_at_start == 0 and not self._was_loaded:
            before, after = self.opening
            self.opening = (before, after + 1) if self._began_after_read else (before + 1, after)
        self._updates_at_start, self._began_after_read = updates, self._was_read
        self._is_known_idle = self._is_over = False

    def end(self) -> None:
        self.number += 1
        self._is_over = True

    def forget_earlier_passes(self, *, in_pass: bool) -> None:
        """Count no pass so far as an epoch, unless a state has been loaded."""
        self._was_read = False
        if not self._was_loaded:
            self._idle, self._is_known_idle, self._updates_at_start = self.number, in_pass, None

    def expect_opening(self, epoch: int, opening: tuple[int, int]) -> None:
        """Expect the opening passes again, before a loaded state of ``epoch`` applies."""
        self._loaded_epoch, self.opening, self._opening_left, self._was_loaded = epoch, opening, sum(opening), True

    def take_opening_pass(self) -> bool:
        """Return whether the pass that is beginning is one of those."""
        self._opening_left -= 1
        return self._opening_left >= 0

    def load(self, number: int, idle: int, opening: tuple[int, int]) -> None:
        self.number, self._idle, self.opening, self._was_loaded = number, idle, opening, True
        self._updates_at_start = self._loaded_epoch = None
        self._is_known_idle = self._is_over = False

    def _latest_is_idle(self) -> bool:
        if self._updates_at_start is None or self.count_updates is None:
            return self._is_known_idle
        return self.count_updates() == self._updates_at_start
