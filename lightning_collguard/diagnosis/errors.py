"""What an error's text says about its cause."""

from __future__ import annotations

import re

from lightning_collguard.diagnosis import known_errors
from lightning_collguard.utils.log import log_once, warn_on_error

_DISCONNECT = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError")
_TIMEOUT = re.compile(r"Timed out|timed out|timeout caused|failed to pass monitoredBarrier|wait timeout", re.IGNORECASE)
_BACKEND = re.compile(r"gloo[/\\]|\[Rank \d+\]: Rank|monitoredBarrier|NCCL (error|communicator)|Application timeout")
_OBJECTS = re.compile(r"in (broadcast_object_list|all_gather_object|gather_object|scatter_object_list)\n")
_GARBAGE = re.compile(r"more than 1EB|size calculation overflowed|negative dimension|UnpicklingError|EOFError")
_CLASSES = frozenset({"DistBackendError", "DistNetworkError", "DistStoreError"})


def is_from_collective(error: BaseException) -> bool:
    """Whether torch.distributed raised this because of other ranks or the network."""
    if type(error).__name__ in _CLASSES:
        return True
    return isinstance(error, RuntimeError) and bool(_BACKEND.search(str(error)[:2000]))


def origin(error: BaseException) -> BaseException:
    """The error that started it: a clean-up's barrier fails only because of the error that it cleans up after."""
    earlier = error.__cause__ or error.__context__
    follows = is_from_collective(error) or isinstance(error, SystemExit)
    return origin(earlier) if follows and isinstance(earlier, Exception) else error


def is_garbled(traceback: str) -> bool:
    """Whether an exchange of objects failed on what it received, as when it has paired with some other collective."""
    return bool(_OBJECTS.search(traceback) and _GARBAGE.search(traceback[-1000:]))


def is_disconnect(text: str) -> bool:
    return bool(_DISCONNECT.search(text))


def is_timeout(text: str) -> bool:
    return bool(_TIMEOUT.search(text))


def advice_for(text: str) -> str | None:
    """For a real error that the table knows."""
    sign = known_errors.find(text)
    return f"{sign.cause} {sign.advice}" if sign and sign.role == "cause" else None


def annotate(error: BaseException) -> None:
    """Add what the table knows to the error's traceback. Before Python 3.11, which has no notes, say it."""
    with warn_on_error("cannot annotate errors"):
        sign = known_errors.find(f"{type(error).__name__}: {error}")
        # Of a timeout in a collective, the guard's verdict says more.
        if sign and (sign.role == "cause" or sign.name == "rendezvous"):
            note = f"{sign.cause} {sign.advice}"
            if not hasattr(error, "add_note"):
                log_once(note, note)
            elif f"collguard: {note}" not in getattr(error, "__notes__", ()):
                error.add_note(f"collguard: {note}")
