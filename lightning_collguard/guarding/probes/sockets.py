"""Counts the bytes that a thread moves to or from an object store. Linux's I/O counters leave out sockets."""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

from lightning_collguard._internals.compat.frames import variables
from lightning_collguard.guarding.probes import stacks

_STORAGE_CLIENTS = (
    "fsspec",
    "s3fs",
    "gcsfs",
    "adlfs",
    "boto3",
    "botocore",
    "s3transfer",
    "google.cloud",
    "azure.storage",
    "pyarrow",
    "obstore",
    "huggingface_hub",
)
_TCP_INFO_BYTES = struct.Struct("=120xQQ")
"""``tcpi_bytes_acked`` and ``tcpi_bytes_received`` in Linux's ``struct tcp_info``."""
_CLIENT_DEPTH = 6
"""A blocking client has its socket in a variable of one of its innermost frames."""
_UNATTRIBUTED_BULK = 64 * 1024
"""Where a thread's own connections are unknown, one that moves less between two looks is taken for logging."""


class SocketTraffic:
    """Measures the TCP traffic of the connections that given threads are waiting on. One thread uses it."""

    def __init__(self) -> None:
        self._totals: dict[str, int] = {}

    def moved(self, frames: Iterable[FrameType], *, remote_path: bool) -> int:
        """Return the bytes sent and received since the last call, for the threads whose innermost frames are given.

        Args:
            frames: One for each thread.
            remote_path: The checkpoint's path is a URL, so a thread is using the network even if its stack hides that.
        """
        descriptors: set[int] = set()
        through_others = False
        for frame in frames:
            own = _descriptors_of(frame)
            descriptors |= own
            through_others |= not own and (remote_path or _in_storage_client(frame))
        # A client may hand its transfers to a pool or to native threads. Then any busy connection could be one.
        guessed = set(map(int, os.listdir("/proc/self/fd"))) - descriptors if through_others else set()
        previous, self._totals = self._totals, {}
        moved = 0
        for descriptor in descriptors | guessed:
            if found := _tcp_total(descriptor):
                name, total = found
                self._totals[name] = total
                if descriptor in descriptors:
                    moved += total - previous.get(name, 0)
                elif total - previous.get(name, total) >= _UNATTRIBUTED_BULK and not _is_store(descriptor):
                    moved += total - previous[name]
        return moved


def remote_file(frame: FrameType) -> tuple[str, int, int] | None:
    """Return the path, position and size of the fsspec file that a thread is reading or writing, if there is one."""
    for each in stacks.outwards(frame):
        if each.f_globals.get("__name__") == "fsspec.spec":
            file = variables(each).get("self")
            position = vars(file).get("loc") if hasattr(file, "__dict__") else None
            if isinstance(position, int):
                return str(getattr(file, "path", "")), position, max(vars(file).get("size") or 0, position)
    return None


def _descriptors_of(frame: FrameType) -> set[int]:
    """Return the sockets that a thread uses itself, or through the event loop of fsspec's asynchronous clients."""
    found: set[int] = set()
    for depth, each in enumerate(stacks.outwards(frame)):
        if (each.f_globals.get("__name__"), each.f_code.co_name) == ("fsspec.asyn", "sync"):
            with suppress(AttributeError, KeyError, RuntimeError):  # the loop's thread changes this mapping
                found.update(variables(each)["loop"]._transports.keys())
        elif depth < _CLIENT_DEPTH:
            values = list(variables(each).values())
            values += [vars(value)["_sock"] for value in values if type(value) is socket.SocketIO]
            found.update(value.fileno() for value in values if issubclass(type(value), socket.socket))
    return found - {-1}


def _in_storage_client(frame: FrameType) -> bool:
    modules = [str(each.f_globals.get("__name__")) for each in stacks.outwards(frame)]
    return "fsspec.implementations.local" not in modules and any(name.startswith(_STORAGE_CLIENTS) for name in modules)


def _tcp_total(descriptor: int) -> tuple[str, int] | None:
    """Return a TCP socket's identity, and the bytes that it has delivered and received; ``None`` for anything else."""
    if sys.platform != "linux":
        return None
    # Through libc, since wrapping the descriptor in a socket object can make it non-blocking for its owner.
    info = ctypes.create_string_buffer(_TCP_INFO_BYTES.size)
    size = ctypes.c_uint(len(info))
    if ctypes.CDLL(None).getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)):
        return None
    with suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}"), sum(_TCP_INFO_BYTES.unpack(info.raw))
    return None


def _is_store(descriptor: int) -> bool:
    """Whether a socket is one end of a connection to the job's store, which carries the guard's own heartbeats."""
    libc = ctypes.CDLL(None)
    for get_address in (libc.getsockname, libc.getpeername):
        address = ctypes.create_string_buffer(128)
        get_address(descriptor, address, ctypes.byref(ctypes.c_uint(len(address))))
        if str(int.from_bytes(address.raw[2:4], "big")) == os.environ.get("MASTER_PORT"):
            return True
    return False
