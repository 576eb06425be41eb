"""Forks ranks from one process that has imported Lightning, which takes seconds.

A forked rank runs to the end of this script and exits as any program does, with its exit hooks.
"""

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


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    import pytest  # noqa: F401
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp
    import torch.utils.tensorboard

    import lightning_collguard
    from harness import economy, rank_main

    for name in lightning_collguard.__all__:
        getattr(lightning_collguard, name)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1).step()
    economy.prepare()
    request = serve()
    become(request)
    torch.distributed.set_debug_level_from_env()
    rank_main.main(request["folder"])
