"""Gives torchrun and Lightning's launcher forked ranks, where they would start new interpreters.

The launcher is the real one, and its ranks are its real children, so signals and exit codes need no forwarding. It has
threads and sockets by the time that it starts a rank, so it cannot fork one itself. A template, copied from it
beforehand, forks the rank as an orphan, and the launcher adopts that. Only Linux lets a process adopt orphans.
"""

import ctypes
import json
import os
import socket
import subprocess
import sys
import time

AVAILABLE = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36


def fork_instead_of(script):
    """From now on, fork wherever ``subprocess.Popen`` would run Python on ``script``.

    Returns ``False`` in the caller, and ``True`` in each process that stands for the script.
    """
    to_template, to_launcher = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if os.fork():
        to_launcher.close()
        _redirect_popen(script, to_template)
        return False
    to_template.close()
    with to_launcher:
        _become(*_serve(to_launcher))
        to_launcher.send(str(os.getpid()).encode())
    return True


def _redirect_popen(script, template):
    # Both launchers construct the class itself, and torchrun has imported it by name.
    original = subprocess.Popen.__init__

    def start(process, args, *positional, **settings):
        if isinstance(args, list | tuple) and args[0] == sys.executable and script in args[1:3]:
            process._execute_child = lambda *_: _adopt(process, template, settings)
        original(process, args, *positional, **settings)

    subprocess.Popen.__init__ = start


def _adopt(process, template, settings):
    request = {
        "parent": os.getpid(),
        "group": None if settings.get("start_new_session") else os.getpgid(0),
        "cwd": settings.get("cwd") or os.getcwd(),
        "env": dict(settings.get("env") or os.environ),
    }
    streams = [(settings.get(name) or getattr(sys, f"__{name}__")).fileno() for name in ("stdout", "stderr")]
    _adopt_orphans(True)
    try:
        socket.send_fds(template, [json.dumps(request).encode()], streams)
        process.pid, process._child_created = int(template.recv(32)), True
    finally:
        _adopt_orphans(False)  # a dead rank's workers must not become the launcher's


def _adopt_orphans(adopt):
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopt), 0, 0, 0) == 0


def _serve(launcher):
    """Be the template, until the launcher is gone. Returns only in a rank, with its request and its streams."""
    os.chdir("/")  # outside the job's folder and process group, it is not counted or signalled with the job
    os.setpgid(0, 0)
    while True:
        message, streams, *_ = socket.recv_fds(launcher, 1 << 20, 2)
        if not message:
            os._exit(0)
        if (middle := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            return json.loads(message), streams
        os.waitpid(middle, 0)
        for stream in streams:
            os.close(stream)


def _become(request, streams):
    if request["group"] is None:
        os.setsid()
    else:
        os.setpgid(0, request["group"])
    for number, stream in enumerate(streams, start=1):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    while os.getppid() != request["parent"]:
        os.kill(request["parent"], 0)  # raises if there is nobody left to wait for
        time.sleep(0.002)
