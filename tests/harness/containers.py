"""Ranks in a PID namespace, as in a container, where process 1 ignores a SIGKILL that is sent from inside."""

import ctypes
import functools
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from lightning.fabric.utilities.rank_zero import rank_zero_only

from harness.jobs import start
from harness.training import train

_CLONE_NEWNS, _CLONE_NEWPID = 0x20000, 0x20000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000


def start_in_one_container(first, **settings):
    """Start two ranks in one namespace. Rank ``first`` is process 1 and the other's parent, as under Lightning."""
    _skip_without_namespaces()
    return start(_shared, world=1, env={"JOB_WORLD": "2", "WORLD_SIZE": "2"}, first=first, **settings)


def start_in_a_container_each(**settings):
    """Start two ranks that are each process 1 of a namespace of their own."""
    _skip_without_namespaces()
    return start(_separate, **settings)


def freeze():
    """Have process 1 stopped from outside its namespace, since it ignores its own SIGSTOP. Call it in process 1."""
    Path("freeze").touch()
    time.sleep(1000)


def _shared(first, **settings):
    _become_process_1()
    rank = first if os.fork() else 1 - first
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    rank_zero_only.rank = rank
    train(**settings)


def _separate(**settings):
    _become_process_1()
    train(**settings)


def _become_process_1():
    """Return in a child that is process 1, with a /proc of its own. The parent stays outside, and exits as it does."""
    libc = ctypes.CDLL(None, use_errno=True)
    _check(libc.unshare(_CLONE_NEWPID))
    if child := os.fork():
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if Path("freeze").exists():
                Path("freeze").unlink()
                os.kill(child, signal.SIGSTOP)
            time.sleep(0.05)
        os._exit(os.waitstatus_to_exitcode(ended[1]) % 256)
    _check(libc.unshare(_CLONE_NEWNS))
    _check(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))  # keeps the next mount inside
    _check(libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None))
    assert os.getpid() == 1


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _skip_without_namespaces():
    if not _can_unshare():
        pytest.skip("cannot make PID namespaces here")


@functools.cache
def _can_unshare():
    try:
        command = ["unshare", "--pid", "--fork", "--mount-proc", "true"]
        return subprocess.run(command, capture_output=True, timeout=30).returncode == 0
    except OSError:
        return False
