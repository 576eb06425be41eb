"""Forks ranks from one process that has imported Lightning, which takes seconds.

A forked rank runs to the end of this script, and exits with its exit hooks as any program does.
"""

import atexit
import gc
import json
import os
import select
import socket
import sys
from contextlib import suppress
from pathlib import Path

import psutil


def serve(owner):
    """Take requests from the listening socket that is standard input, for as long as the process ``owner`` lives.

    Returns only in a child, with its request.
    """
    children = {}
    with socket.socket(fileno=os.dup(0)) as listener:
        while lives(owner):
            if select.select([listener], [], [], 0.05)[0]:
                with listener.accept()[0] as client, suppress(OSError, ValueError):  # a test can time out halfway
                    with client.makefile() as lines:
                        request = json.loads(lines.readline())
                    if (pid := os.fork()) == 0:
                        return request
                    children[pid] = request["stem"]
                    publish(f"{request['stem']}.pid", pid)
                    client.sendall(b"\n")
            for pid in list(children):
                if (found := os.waitpid(pid, os.WNOHANG))[0]:
                    publish(f"{children.pop(pid)}.exit", os.waitstatus_to_exitcode(found[1]))
    os._exit(0)


def lives(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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
    launched = request["forks_ranks"] and launched_ranks.fork_instead_of(rank_main.__file__)
    if launched:
        os.environ.setdefault("JOB_FULL_EXIT", "python")  # as the interpreter that it stands for would
    if os.environ.get("JOB_FULL_EXIT") != "native":
        economy.skip_native_teardown()
    try:
        if launched or request["torchrun"] is None:
            rank_main.main(request["folder"])
        else:
            torch.distributed.run.main([*request["torchrun"], *sys.argv])
        exit_code = (os.getpid(), 0)
    except SystemExit as stop:
        exit_code = (os.getpid(), stop.code or 0) if isinstance(stop.code, int | None) else (None, None)
        raise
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
    import torch.distributed.algorithms.ddp_comm_hooks
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.distributed.run
    import torch.utils.tensorboard

    import lightning_collguard
    from harness import economy, launched_ranks, rank_main
    from lightning_collguard._internals.compat import dynamo

    for name in lightning_collguard.__all__:
        getattr(lightning_collguard, name)
    with suppress(ImportError):
        import torch.distributed._tensor  # Lightning imports this late
    for name in os.environ.get("ZYGOTE_IMPORTS", "").split():  # for a benchmark whose every job needs them
        __import__(name)
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1).step()
    if not torch.cuda.device_count():  # in a fork this copies every page of the package; GPU jobs do it themselves
        dynamo.skip_guard_frames()
    economy.prepare()
    economy.skip_finalizers_at_exit()
    gc.enable()
    request = serve(owner=int(sys.argv[1]))
    become(request)
    torch.distributed.set_debug_level_from_env()
    run(request)
