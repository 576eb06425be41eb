"""Finds and tries TCP ports, for the checks that run before there is a process group."""

from __future__ import annotations

import socket

LOCALHOST = "127.0.0.1"


def free_port() -> int:
    """Return a port on this host that is free now."""
    with socket.socket() as probe:
        probe.bind((LOCALHOST, 0))
        return int(probe.getsockname()[1])


def connection_error(address: str, port: int, timeout: float) -> str | None:
    """Connect and hang up. Return why that failed, or ``None`` if it worked."""
    try:
        socket.create_connection((address, port), timeout).close()
    except (OSError, UnicodeError) as error:  # the second is for a malformed host name
        return getattr(error, "strerror", None) or str(error)
    return None
