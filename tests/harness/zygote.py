"""Forks ranks from one process that has imported Lightning, which takes seconds.

A forked rank runs to the end of this script, and exits with its exit hooks as any program does.
"""

import atexit
import gc
import json
import os
import select
import sys
from pathlib import Path


def serve():
    """Returns only in a child, with its request."""
    children, pending = {}, b""
    while True:
        if select.select([0], [], [], 0.05)[0]:
            data = os.read(0, 1 << 16)
            if not data:
                os._exit(0)
            *lines, pending = (pending + data).split(b"\n")
            for request in map(json.loads, lines):
                if (pid := os.fork()) == 0:
                    return request
                children[pid] = request["stem"]
                publish(f"{request['stem']}.pid", pid)
        for pid in list(children):
            if (found := os.waitpid(pid, os.WNOHANG))[0]:
                publish(f"{children.pop(pid)}.exit", os.waitstatus_to_exitcode(found[1]))


def publish(path, value):
    try:
        Path(f"{path}~").write_text(str(value))
        os.replace(f"{path}~", path)
    except OSError:
        pass  # the test has removed its folder


def become(request):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(f"{request['stem']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(request["env"])
    sys.path += request["path"]
    os.chdir(request["folder"])
    if request["netns"]:
        import ctypes

        assert ctypes.CDLL(None).setns(os.open(f"/run/netns/{request['netns']}", os.O_RDONLY), 0) == 0


def run(request):
    """Be the rank or the launcher, and note the code that Python is going to exit with."""
    global exit_code
    sys.argv = [rank_main.__file__, request["folder"]]  # Lightning's launcher starts this again for the other ranks
    try:
        if request["torchrun"] is None:
            rank_main.main(request["folder"])
        else:
            torch.distributed.run.main([*request["torchrun"], *sys.argv])
        exit_code = (os.getpid(), 0)
    except Exception:
        exit_code = (os.getpid(), 1)
        raise


def skip_teardown():
    """As the last exit hook, end the process without freeing every module."""
    if exit_code[0] == os.getpid() and "JOB_FULL_EXIT" not in os.environ:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_code[1])


exit_code = (None, None)
gc.disable()  # a third of the time of importing Lightning goes into collections

if __name__ == "__main__":
    atexit.register(skip_teardown)
    sys.path[0] = str(Path(__file__).parents[1])
    import pytest  # noqa: F401
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    import torch.distributed.run
    import torch.utils.tensorboard

    import lightning_collguard
    from harness import economy, rank_main

    for name in lightning_collguard.__all__:
        getattr(lightning_collguard, name)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1).step()
    economy.prepare()
    gc.enable()
    request = serve()
    become(request)
    torch.distributed.set_debug_level_from_env()
    run(request)
