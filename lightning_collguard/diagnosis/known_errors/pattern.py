"""This module defines one entry of the table of known errors."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

RUN_DOCTOR = "Run `collguard doctor` the way you launch the job"


class ErrorRole(str, Enum):
    """A role is what an error says about the rank that reported it."""

    CAUSE = "cause"
    """Something went wrong on this rank."""
    WAIT = "wait"
    """This rank timed out while it waited for another."""
    CONSEQUENCE = "consequence"
    """This rank failed because another had already ended."""
    HINT = "hint"
    """The error may be harmless, or says nothing of who is at fault.

    It counts only where the logs hold nothing else.
    """


@dataclass(frozen=True)
class ErrorPattern:
    """An error pattern says how to recognise one kind of error, and what to tell the user about it."""

    name: str
    """The name is the ``kind`` that ``collguard explain --json`` prints."""
    pattern: str
    """The pattern is a regular expression, in which spaces are ignored."""
    cause: str
    advice: str
    role: ErrorRole = ErrorRole.CAUSE
    vague: bool = False
    """The message gives no reason, so any specific cause in the logs takes its place, even a later one."""
    may_be_remote: bool = False
    """A peer's end looks the same, so a specific cause on another rank takes its place."""
    may_follow_timeout: bool = False
    """After the rank's own timeout, this is only part of how it ends."""
    detail: str = ""
    """The detail is a sentence to follow the cause, with the names of the pattern's groups in braces."""
    in_traceback: str = ""
    """This regular expression finds the error by its innermost frame, in ``PATH in FUNCTION raised ERROR``."""
    condition: Callable[[re.Match[str]], bool] | None = None
    """A match counts only if it passes this test, which can compare the numbers in a message."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """Return ``pattern``, compiled for text that has been through :func:`squeeze`."""
        return re.compile(self.pattern.replace(" ", ""))

    @property
    def explanation(self) -> str:
        """Return the cause, followed by the advice."""
        return f"{self.cause} {self.advice}"

    def search(self, squeezed: str) -> re.Match[str] | None:
        """Find this error in text that has been through :func:`squeeze`."""
        match = self.regex.search(squeezed)
        return match if match and (self.condition is None or self.condition(match)) else None

    def detail_in(self, squeezed: str) -> str:
        """Return ``detail``, filled in from a message that has been through :func:`squeeze`."""
        match = self.regex.search(squeezed)
        return self.detail.format(**match.groupdict()) if match and all(match.groupdict().values()) else ""

    @property
    def explains_itself(self) -> bool:
        """Return whether the explanation is complete without knowing what the other ranks were doing."""
        return self.role is ErrorRole.CAUSE or self.name == "rendezvous"


def squeeze(text: str) -> str:
    """Remove all white space from ``text``."""
    return "".join(text.split())
