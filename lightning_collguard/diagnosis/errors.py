"""Tell from an error's text what kind of error it is."""

from __future__ import annotations

import re

from lightning_collguard.diagnosis import known_errors

_DISCONNECT = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError")
_TIMEOUT = re.compile(r"timed out|timeout caused|failed to pass monitoredBarrier|wait timeout", re.IGNORECASE)
_OBJECTS = re.compile(r"in (broadcast_object_list|all_gather_object|gather_object|scatter_object_list)\n")
_GARBAGE = re.compile(r"more than 1EB|size calculation overflowed|negative dimension|UnpicklingError|EOFError")


def is_garbled(traceback: str) -> bool:
    """Whether an exchange of objects failed on what it received, as when it has paired with some other collective."""
    return bool(_OBJECTS.search(traceback) and _GARBAGE.search(traceback[-1000:]))


def is_disconnect(text: str) -> bool:
    """Return whether the error says that the other end of a connection has gone."""
    return bool(_DISCONNECT.search(text))


def is_timeout(text: str) -> bool:
    """Return whether the error says that a wait ran out of time."""
    return bool(_TIMEOUT.search(text))


def advice_for(text: str) -> str | None:
    """Return the cause and the fix of an error that ``known_errors`` lists, unless it only follows from another."""
    pattern = known_errors.find(text)
    return pattern.explanation if pattern and pattern.role is known_errors.ErrorRole.CAUSE else None
