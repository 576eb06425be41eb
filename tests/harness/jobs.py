"""Starting a job, and reading what it left behind."""

import atexit
import fcntl
import functools
import json
import linecache
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from harness import launched_ranks
from harness.abilities import FSDP2_ON_CPU

HERE = Path(__file__).parent
IMPORT_FOLDERS = [HERE.parents[1], HERE.parent, HERE.parent / "e2e"]
"""Where a rank finds the package, the harness, and the test file that holds its hooks."""
ENV = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # its pool of workers can outlive a job
    "RES_OPTIONS": "timeout:1 attempts:1",  # the store looks up its clients' names, inside our short timeouts
    "PYTHONFAULTHANDLER": "1",
    "COLLGUARD_DEBUG": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": os.pathsep.join([*map(str, IMPORT_FOLDERS), os.environ.get("PYTHONPATH", "")]),
}
_ENVIRONMENT_AT_IMPORT = dict(os.environ)
"""What the zygote inherits, so that nothing set by the first test reaches the jobs of all the others."""


def run(function, *, ranks=None, **settings):
    """Run ``function`` on every rank, until ``ranks`` or all have ended. See :func:`start`."""
    return start(function, **settings).wait(ranks=ranks)


def start(
    function,
    *,
    world=2,
    launcher=None,
    gpu=False,
    env=None,
    hosts=None,
    folder=None,
    deadline=90,
    full_exit=False,
    new_interpreters=False,
    **arguments,
):
    """Start ``function(**arguments)`` on ``world`` ranks, and return the job.

    ``launcher``: ``None`` forks the ranks; ``"self"`` leaves it to Lightning; a list is torchrun's flags.
    ``new_interpreters``: a launcher's ranks import everything anew, which takes seconds. By default they are forked.
    ``hosts``: per rank, a network namespace and its settings.
    ``full_exit``: after its exit hooks, a rank also frees every module and runs C++ destructors, which is most of a
    short job's CPU time.
    """
    if arguments.get("kind") == "fsdp2" and not gpu and not FSDP2_ON_CPU:
        pytest.skip("this torch has no FSDP2 on CPU")
    job = Job(Path(folder or tempfile.mkdtemp(prefix="job-", dir=_scratch())), world, deadline)
    job.folder.mkdir(parents=True, exist_ok=True)
    for pattern in ("process-*", "ready-*", "result-*", "mark-*"):
        for stale in job.folder.glob(pattern):
            stale.unlink()
    (job.folder / "job.pickle").write_bytes(pickle.dumps((function, arguments)))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    shared.update({"JOB_WORLD": str(world), "JOB_DEVICE": "cuda" if gpu else "cpu", **(env or {})})
    if full_exit or gpu or launcher == "self":
        shared["JOB_FULL_EXIT"] = "native" if full_exit or gpu else "python"
    if launcher is not None:
        flags = [f"--nproc-per-node={world}", "--master-addr=127.0.0.1", f"--master-port={shared['MASTER_PORT']}"]
        torchrun = None if launcher == "self" else [*flags, *launcher]
        job.fork(0, shared, None, torchrun, forks_ranks=launched_ranks.AVAILABLE and not new_interpreters)
        return job
    for rank in range(world):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
        if gpu or hosts:  # every rank is a node of its own, which lets NCCL put several on one device
            own.update(LOCAL_RANK="0", NODE_RANK=str(rank), JOB_NODES=str(world))
        if gpu:
            own.update(nccl_host(rank))
        netns, settings = hosts[rank] if hosts else (None, {})
        job.fork(rank, {**own, **shared, **settings}, netns)
    return job


def nccl_host(rank):
    """Return the variables that make NCCL take ``rank`` for a host of its own, which it reaches over loopback."""
    return {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def restarting(times, *, guarded=True):
    """Return the settings of a job that torchrun restarts up to ``times`` times."""
    flags, env = [f"--max-restarts={times}"], {}
    # Where the guard cannot list the store's keys, gloo's stale ones break the restart, as they do unguarded.
    if not guarded or not hasattr(torch.distributed.Store, "list_keys"):
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return {"launcher": flags, "env": env}


def program(*arguments, python=sys.executable, env=None, folder=None, deadline=150):
    """Start ``python *arguments`` in a new interpreter, in a folder of its own. It launches its own ranks."""
    job = Job(Path(folder or tempfile.mkdtemp(prefix="job-", dir=_scratch())), None, deadline)
    job.launch([python, *map(str, arguments)], {"GLOO_SOCKET_IFNAME": "lo", **(env or {})})
    return job


def under_runner(function, *options, world=2, folder, env=None, deadline=120, shell=None, **arguments):
    """Start ``collguard run`` around a launcher like srun, whose ranks are not its children.

    ``shell``: a script in between, in which ``"$@"`` starts the launcher.
    """
    job = Job(Path(folder), world, deadline)
    (job.folder / "job.pickle").write_bytes(pickle.dumps((function, arguments)))
    launcher = [sys.executable, HERE / "remote_launcher.py", _zygote_address(), world, *(free_port() for _ in range(8))]
    launcher = ["sh", "-c", shell, "sh", *launcher] if shell else launcher
    command = [sys.executable, "-m", "lightning_collguard", "run", *options, "--", *map(str, launcher)]
    job.launch(command, {"GLOO_SOCKET_IFNAME": "lo", "JOB_WORLD": str(world), "JOB_DEVICE": "cpu", **(env or {})})
    return job


def free_port():
    """Below the range that the kernel hands out, and in this process's own block, so that no other job takes it."""
    while True:
        port = 10000 + os.getpid() % 200 * 100 + next(_ports) % 100
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port


_ports = iter(range(10**9))


class Job:
    def __init__(self, folder, world, deadline):
        self.folder, self.world, self._deadline = folder, world, deadline
        self._count, self._launcher = 0, None
        self.codes, self.leftovers, self.ended, self.timed_out = [], [], None, False

    def fork(self, index, env, netns, torchrun=None, forks_ranks=False):
        request = {
            "stem": str(self.folder / f"process-{index}"),
            "folder": str(self.folder),
            "env": env,
            "netns": netns,
            "torchrun": torchrun,
            "forks_ranks": forks_ranks,
            "path": sys.path[:2],  # a benchmark's folder
        }
        _ask_zygote(request)
        self._count += 1

    def launch(self, command, env):
        with open(self.folder / "process-0.log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            environment = {**os.environ, **ENV, **env}
            self._launcher = subprocess.Popen(
                command, cwd=self.folder, env=environment, start_new_session=True, **streams
            )
        (self.folder / "process-0.pid").write_text(str(self._launcher.pid))

    def wait(self, *, may_hang=False, ranks=None):
        """``ranks``: the ones that will end by themselves."""
        try:
            self.timed_out = not until(lambda: None not in self._codes(ranks), self._deadline, required=False)
            self.codes = self._codes()
            if self.timed_out and not may_hang:
                self._dump_stacks()
            until(lambda: not self.processes(), 0 if self.timed_out or ranks else 10, required=False)
            self.ended, self.leftovers = time.time(), self.processes()
        finally:
            self.kill()
        assert may_hang or not self.timed_out, f"the job did not end\n{self.gist}\n{self.output[-6000:]}"
        return self

    def processes(self):
        """Every live process of the job: each has the job's folder as its working directory."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self.folder.resolve()) and process.pid != os.getpid():
                    found.append(process)
        return found

    def _dump_stacks(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGABRT)
        time.sleep(0.5)

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        if self._launcher:
            self._launcher.wait()

    def pid(self, index):
        return int((self.folder / f"process-{index}.pid").read_text())

    def _codes(self, ranks=None):
        if self._launcher:
            return [self._launcher.poll()]
        paths = [self.folder / f"process-{index}.exit" for index in ranks or range(self._count)]
        return [int(path.read_text()) if path.exists() else None for path in paths]

    @property
    def output(self):
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("process-*.log")))

    @property
    def gist(self):
        """The output without torch's and Lightning's frames."""
        return re.sub(
            r'.*File "[^"]*(-packages|harness)/.*\n(.*    .*\n){0,2}|.*(frame #|Initializing dist|available: |'
            r"Tip: |LeafSpec|`weights_only`|-{20}|distributed_backend|All distributed|TCPStore.cpp|"
            r"Exception raised from|^#\d+ |AccumulateGrad|Tensor Cores|hostname of the client|"
            r"worker processes in total|check_worker_number).*\n",
            "",
            self.output,
        )

    @property
    def incidents(self):
        paths = sorted(self.folder.rglob("incident-*.json"), key=lambda path: path.stat().st_mtime)
        return [{**json.loads(path.read_text()), "written": path.stat().st_mtime} for path in paths]

    def report(self, name):
        (path,) = self.folder.rglob(name)
        return json.loads(path.read_text())

    def result(self, rank=0):
        return pickle.loads((self.folder / f"result-{rank}").read_bytes())

    def marked(self, name="fault"):
        """When a rank first called ``mark(name)``, or ``None``."""
        return min((path.stat().st_mtime for path in self.folder.glob(f"mark-{name}-*")), default=None)

    def await_mark(self, name="fault"):
        assert until(lambda: self.marked(name), self._deadline, required=False), self.gist

    def finished(self, *, quiet=False):
        """Assert a clean end. ``quiet``: with no incident and no warning of the guard's."""
        assert set(self.codes) == {0} and not self.leftovers, f"{self.codes} {self.leftovers}\n{self.gist}"
        assert not [incident for incident in self.incidents if incident["fatal"] or quiet], self.gist
        assert not quiet or "collguard: warning" not in self.output, self.gist
        return self

    def verdict(self, kind, culprits, line=None, *, within=None):
        """Assert that the guard ended the job. ``line``: text in the source line that the report leads with."""
        fatal = [incident for incident in self.incidents if incident["fatal"]]
        assert [(each["kind"], each["culprits"]) for each in fatal] == [(kind, culprits)], self.gist
        assert self.output.count("; ending the job") == 1, self.gist
        assert line is None or line in source(fatal[0]["groups"][0]), self.gist
        assert within is None or fatal[0]["written"] - self.marked() <= within, self.gist
        assert not self.leftovers and self.ended - fatal[0]["written"] < 15, f"{self.leftovers}\n{self.gist}"
        assert any(self.codes), self.gist
        return fatal[0]


def source(group):
    """The text of the first line that an incident gives for a group of ranks."""
    path, _, line = (group["frames"] or [":0"])[0].partition(" in ")[0].rpartition(":")
    return linecache.getline(path, int(line))


def until(condition, seconds, *, required=True):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert met or not required, "waited in vain"
    return met


def until_guard_threads_end(seconds=60):
    """Wait until this process has none of the guard's threads, so that all its reports are on disk."""
    # Garbage collection can strike on such a thread, and an old loader's finalizer waits 5 s for each worker.
    until(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("collguard")], seconds)


def _ask_zygote(request):
    """Return once the process exists."""
    with socket.socket(socket.AF_UNIX) as zygote:
        zygote.settimeout(240)
        zygote.connect(_zygote_address())
        zygote.sendall(json.dumps(request).encode() + b"\n")
        assert zygote.recv(1), "the zygote could not fork"


@functools.cache
def _zygote_address():
    """Start the zygote, unless another of pytest's workers has. conftest.py gives those one folder to meet in."""
    folder, owner = os.environ.get("ZYGOTE_FOLDER"), os.environ.get("ZYGOTE_OWNER", str(os.getpid()))
    if folder is None:
        folder = tempfile.mkdtemp(prefix="zygote-")
        _at_own_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
    address = os.path.join(folder, "socket")
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address)
                listener.listen()
                command = [sys.executable, str(HERE / "zygote.py"), owner]
                _zygotes.append(
                    subprocess.Popen(
                        command, stdin=listener, cwd=HERE.parents[1], env={**_ENVIRONMENT_AT_IMPORT, **ENV}
                    )
                )
    return address


_zygotes = []  # Python warns of a process that is still running when the last reference to it goes


@functools.cache
def _scratch():
    if os.environ.get("KEEP_JOBS"):
        return None
    folder = tempfile.mkdtemp(prefix="collguard-tests-")
    _at_own_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
    return folder


def _at_own_exit(action):
    """On Python 3.13 a forked loader worker runs its parent's exit hooks."""
    pid = os.getpid()
    atexit.register(lambda: os.getpid() == pid and action())
