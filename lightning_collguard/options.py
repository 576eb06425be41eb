"""The options that ``CollGuard`` and ``guard`` share."""

from __future__ import annotations

import difflib
import math
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checked options, with every duration in seconds. Build one with :meth:`parse`."""

    warn_after: float = 30.0
    """Print a verdict after a standstill this long, once per place in the code."""

    stall_timeout: float | Literal["auto"] | None = None
    """End the job after a standstill this long. ``None``: the timeout that the wait would have had unguarded."""

    max_wait: float = 12 * 3600.0
    """Cap on a wait that progress keeps extending."""

    on_stall: Literal["abort", "warn"] = "abort"
    """``"warn"`` ends the job no sooner than torch would have."""

    on_incident: Callable[[dict[str, Any]], object] | None = None
    """Called with each incident's dict, on the rank that judged it."""

    stragglers: bool = True
    """Time each step's sections, and report the ranks that are slow."""

    report_dir: str | None = None
    """Where reports go. ``None``: ``collguard/`` in the log directory."""

    given: frozenset[str] = field(default=frozenset(), compare=False)
    """The names of the options that the user passed, even with their default values."""

    @classmethod
    def parse(cls, **given: Any) -> Options:
        """Check what the user passed. Raises ``TypeError`` or ``ValueError``, quoting the value."""
        known = [each.name for each in fields(cls) if each.name != "given"]
        for name, value in given.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
                raise TypeError(f"Unknown option {name}={value!r}. {hint}")
        for name in given.keys() & {"warn_after", "max_wait"}:
            given[name] = parse_seconds(name, given[name])
        if given.get("stall_timeout") not in (None, "auto"):
            given["stall_timeout"] = parse_seconds("stall_timeout", given["stall_timeout"], ', None or "auto"')
        if given.get("on_stall", "abort") not in ("abort", "warn"):
            raise ValueError(f'on_stall must be "abort" or "warn", got {given["on_stall"]!r}.')
        if given.get("on_incident") is not None and not callable(given["on_incident"]):
            raise TypeError(f"on_incident must be a callable or None, got {given['on_incident']!r}.")
        if not isinstance(given.get("stragglers", True), bool):
            raise TypeError(f"stragglers must be True or False, got {given['stragglers']!r}.")
        if given.get("report_dir") is not None:
            given["report_dir"] = parse_folder("report_dir", given["report_dir"])
        return cls(**given, given=frozenset(given))

    def over(self, base: Options) -> Options:
        """Return ``base``, with every option that was given here taken from here."""
        return replace(base, **{name: getattr(self, name) for name in self.given}, given=base.given | self.given)


def disabled() -> bool:
    """Whether ``COLLGUARD_DISABLE`` switches the guard off."""
    return os.environ.get("COLLGUARD_DISABLE", "").strip().lower() in ("1", "true", "yes", "on")


def parse_seconds(name: str, value: object, also: str = "") -> float:
    """Return the duration that was passed as ``name``, in seconds. ``also`` names the other values that it may have."""
    message = f"{name} must be a positive, finite number of seconds or a timedelta{also}, got {value!r}."
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        raise (ValueError if isinstance(value, str) else TypeError)(message)
    if not (seconds > 0 and math.isfinite(seconds)):
        raise ValueError(message)
    return seconds


def parse_folder(name: str, value: object) -> str:
    """Return the path or URL that was passed as ``name``."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise TypeError(f"{name} must be a path or a URL, got {value!r}.")
    if not path or "\0" in path:
        raise ValueError(f"{name} must name a folder, got {value!r}.")
    return path
