"""The table of errors that the guard recognises, each with its cause and advice. Live jobs and logs share it.

Patterns are matched with all white space removed, from them and from the text, so that rewrapped lines still match.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

_MAX_SEARCHED_CHARS = 8000
"""Only the end of a long text is searched, since that is where a traceback has its message."""


class Role(str, Enum):
    """What an error says about the rank that reported it."""

    CAUSE = "cause"
    """Something went wrong on this rank."""
    WAIT = "wait"
    """This rank timed out while it waited for another."""
    CONSEQUENCE = "consequence"
    """This rank failed because another had already ended."""


@dataclass(frozen=True)
class ErrorPattern:
    """One kind of error: how to recognise it, and what to tell the user."""

    name: str
    """The ``kind`` that ``collguard explain --json`` prints."""
    role: Role
    pattern: str
    """A regular expression, in which spaces are ignored."""
    cause: str
    advice: str
    vague: bool = False
    """The message gives no reason, so any specific cause in the logs takes its place, even a later one."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """``pattern``, compiled for text that has been through :func:`squeeze`."""
        return re.compile(self.pattern.replace(" ", ""))

    @property
    def explanation(self) -> str:
        """The cause, followed by the advice."""
        return f"{self.cause} {self.advice}"

    @property
    def explains_itself(self) -> bool:
        """Whether the explanation is complete without knowing what the other ranks were doing."""
        return self.role is Role.CAUSE or self.name == "rendezvous"


_RUN_DOCTOR = "Run `collguard doctor` the way you launch the job"
_SET_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all hosts share, and check the firewall. "
    f"{_RUN_DOCTOR}."
)
_FIND_LATE_RANK = (
    "Look at the ranks that did not report: one is slow (a resume, a save, its data), stuck, or in another collective. "
    "A longer timeout helps only a slow one. CollGuard or guard() would name the rank and its line."
)
_FIND_PEER = "Find the rank that ended first, and read its own output and its host's system log (dmesg)."
_NCCL2_FAILED = (
    r"NCCL Async Error|Failed to (initialize NCCL communicator|get NCCL unique ID)|"
    r"NCCL (operation|AllReduce|AllGather|AllToAll|Reduce|ReduceScatter|Broadcast|Gather|Barrier|Send|Recv|"
    r"GroupStart|GroupEnd|split) failed"
)
"""How the nccl2 backend's ``RuntimeError`` starts. The calls are listed, since NCCL's info lines say "failed" too."""

# The first that matches a line wins, so specific patterns come before general ones.
PATTERNS = (
    ErrorPattern(
        "guard",
        Role.CAUSE,
        r"collguard: .{5,80}; ending the job",
        "The guard ended the job.",
        "Read its report: `collguard show` on the job's log folder.",
    ),
    ErrorPattern(
        "detail-debug",
        Role.CAUSE,
        r"does not support allgather_into_tensor_coalesced|Backend nccl is missing implementation of split",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps NCCL in a backend that cannot do "
        "what sharded tensors need, such as full_tensor().",
        "Unset TORCH_DISTRIBUTED_DEBUG, or gather with lightning_collguard.full_tensor, which works under it.",
    ),
    ErrorPattern(
        "infiniband-memory",
        Role.CAUSE,
        r"ibv_(create_cq|create_qp|reg_mr\w*?) failed",
        "NCCL could not set up InfiniBand, most often because the limit on locked memory is too low.",
        "Set `ulimit -l unlimited` on every host (Docker: --ulimit memlock=-1). "
        "NCCL_IB_DISABLE=1 confirms it, at a cost in speed.",
    ),
    ErrorPattern(
        "shared-memory",
        Role.CAUSE,
        r"creating shared memory segment|failed to extend /dev/shm|insufficient shared memory|"
        r"out of shared memory|unable to (write to file|allocate shared memory).{0,30}torch_",
        "/dev/shm is full, and NCCL and loader workers both need it.",
        "Enlarge it (Docker: --shm-size=8g or --ipc=host), or use fewer loader workers.",
    ),
    ErrorPattern(
        "duplicate-gpu",
        Role.CAUSE,
        r"Duplicate GPU detected",
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Start one rank per GPU, and select the device by the local rank before the first collective.",
    ),
    ErrorPattern(
        "no-interface",
        Role.CAUSE,
        r"no socket interface found|Unable to find (address|interface) for",
        "The network interface that is named in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is not on that host.",
        _SET_INTERFACE,
    ),
    ErrorPattern(
        "refused",
        Role.CAUSE,
        r"(NCCL WARN|socket(Start|Poll)Connect|Net:).{0,200}?(Connection refused|No route to host|"
        r"Network is unreachable|Connection timed out|Software caused connection abort)|connectFullMesh failed|"
        r"gloo.{0,200}?(Connection refused|No route to host|Network is unreachable)",
        "A rank could not connect to a peer. Usually the backend picked an "
        "interface that the other hosts cannot reach.",
        _SET_INTERFACE,
    ),
    ErrorPattern(
        "port-taken",
        Role.CAUSE,
        r"(server socket|code:-98).{0,200}?([Aa]ddress already in use|EADDRINUSE)",
        "MASTER_PORT is taken, often by ranks left over from an earlier run.",
        "End those processes, or choose another MASTER_PORT.",
    ),
    ErrorPattern(
        "size-mismatch",
        Role.CAUSE,
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|inconsistent \d+ params",
        "Ranks passed different shapes to one collective, or were in different collectives.",
        "Make every rank call the same collectives in the same order, with the same shapes.",
    ),
    ErrorPattern(
        "garbled",
        Role.CAUSE,
        r"Tried to allocate more than 1EB",
        "An exchange of objects read garbage as a size, so it had paired with another collective.",
        "Look for a save, gather or broadcast that only some ranks call.",
    ),
    ErrorPattern(
        "unused-parameters",
        Role.CAUSE,
        r"Expected to have finished reduction|parameters that were not used in producing the loss",
        "Some parameters got no gradient in a step, and DDP was still waiting for them.",
        "Use them in the loss on every rank, freeze them, or pass find_unused_parameters=True.",
    ),
    ErrorPattern(
        "gpu-memory",
        Role.CAUSE,
        r"CUDA out of memory|CUDA error: out of memory|Cuda failure.{0,6}out of memory",
        "A GPU ran out of memory.",
        "Use a smaller batch, activation checkpointing or sharding, and check for other processes on that GPU.",
    ),
    ErrorPattern(
        "gpu-fault",
        Role.CAUSE,
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|NVRM: Xid",
        "A GPU or its link has failed.",
        "Take that host out of the job, and check dmesg and nvidia-smi -q there.",
    ),
    ErrorPattern(
        "cuda-error",
        Role.CAUSE,
        r"device-side assert triggered|illegal memory access",
        "A CUDA kernel failed, for example on an index out of range.",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 to get the line that launched it.",
    ),
    ErrorPattern(
        "disk-full",
        Role.CAUSE,
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk is full.",
        "Free space where checkpoints and temporary files (TMPDIR) go.",
    ),
    ErrorPattern(
        "host-memory",
        Role.CAUSE,
        r"oom[-_]kill|Out of memory: Kill|OOMKilled|task \d+: Out Of Memory",
        "The kernel killed a process for lack of host memory.",
        "Give the job more memory, or use less: fewer loader workers, sharded checkpoints.",
    ),
    ErrorPattern(
        "time-limit",
        Role.CAUSE,
        r"DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "The scheduler ended the job.",
        "Requeue it, and resume from the last checkpoint.",
    ),
    ErrorPattern(
        "worker-died",
        Role.CAUSE,
        r"DataLoader worker \(pid.{1,40}?(is killed by signal|exited unexpectedly)",
        "A loader worker died.",
        "Check host memory and /dev/shm. With num_workers=0 an error of its own would show in full.",
    ),
    ErrorPattern(
        "killed",
        Role.CAUSE,
        r"exitcode: -9\b|exitcode: -9\D|terminated with (code -9|signal SIGKILL)|"
        r"Signal 9 \(SIGKILL\)|task \d+: Killed|line \d+: \d+ Killed",
        "A rank was killed with SIGKILL, which leaves no traceback. "
        "The kernel does that when host memory runs out, but so may a scheduler or a person.",
        "Look for an oom-kill in that host's dmesg, and at the scheduler's record of the job.",
    ),
    ErrorPattern(
        "crashed",
        Role.CAUSE,
        r"exitcode: -(11|7)\D|terminated with (code -11|signal SIG(SEGV|BUS))|Segmentation fault",
        "A rank crashed in native code.",
        "Rerun with PYTHONFAULTHANDLER=1 to get its Python stack.",
    ),
    ErrorPattern(
        "nccl-usage",
        Role.CAUSE,
        rf"(NCCL [Ee]rror|{_NCCL2_FAILED}).{{0,200}}?invalid usage|ncclInvalidUsage",
        "NCCL refused a call as invalid. The message alone does not say why.",
        "Check that each rank has its own GPU, that peers are numbered as the call "
        "expects, and that every rank of the group takes "
        "part in its first send or receive. NCCL_DEBUG=WARN gives NCCL's reason. "
        f"{_RUN_DOCTOR}, with --mesh, to try each group.",
        vague=True,
    ),
    ErrorPattern(
        "nccl-system",
        Role.CAUSE,
        r"unhandled system error|ncclSystemError",
        "A system call failed inside NCCL. The usual causes are an interface that other hosts cannot "
        "reach, a low limit on locked memory, and a small /dev/shm.",
        f"Rerun with NCCL_DEBUG=WARN for the call that failed. {_RUN_DOCTOR}: it checks all three.",
        vague=True,
    ),
    ErrorPattern(
        "ray-report",
        Role.CAUSE,
        r"(ray\.train\.report|SynchronizationActor).{0,120}?has not been called by all",
        "Only some workers called ray.train.report, which waits for all.",
        "Call it on every worker, unconditionally.",
    ),
    ErrorPattern(
        "rendezvous",
        Role.WAIT,
        r"waiting for clients\. \d+/\d+ clients joined|client socket has (timed out|"
        r"failed to connect to any)|in store based barrier|Rendezvous(Timeout|Connection)Error",
        "The ranks never all met: some did not start, or cannot reach the host that holds the store.",
        f"Check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size. {_RUN_DOCTOR}.",
    ),
    ErrorPattern(
        "store-timeout",
        Role.WAIT,
        r"wait timeout after|Socket Timeout|store->get\(.{1,40}?got error",
        "Ranks waited in the job's store for a peer that did not come, as when a "
        "group's first collective is not called by all.",
        _FIND_LATE_RANK,
    ),
    ErrorPattern(
        "watchdog",
        Role.WAIT,
        r"Watchdog caught collective operation timeout|WorkNCCL\(.{0,200}?ran for \d+ milliseconds before timing out|"
        r"NCCL operation timed out|timeout - collective operation timed out",
        "NCCL's watchdog ended ranks that had waited too long in a collective. "
        "It fires on those that waited, not on the one at fault.",
        _FIND_LATE_RANK,
    ),
    ErrorPattern(
        "gloo-timeout",
        Role.WAIT,
        r"Timed out waiting \d+ms for (send|recv)|"
        r"failed to pass monitoredBarrier|Application timeout caused pair closure",
        "gloo timed out on ranks that waited in a collective. It fires on those that waited, not on the one at fault.",
        _FIND_LATE_RANK,
    ),
    ErrorPattern(
        "peer-gone",
        Role.CONSEQUENCE,
        r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|"
        r"NCCL communicator was aborted|Did the remote server shutdown|(gloo|"
        r"TCPStore|Dist\w+Error).{0,200}?Broken pipe",
        "These ranks lost their connection to a peer, which had ended first.",
        _FIND_PEER,
    ),
    ErrorPattern(
        "nccl-failed",
        Role.CAUSE,
        _NCCL2_FAILED,
        "A call to NCCL failed. The message alone does not say why, and the fault may be on another rank.",
        f"Read the other ranks' logs, and rerun with NCCL_DEBUG=WARN for NCCL's reason. {_RUN_DOCTOR}.",
        vague=True,
    ),
    ErrorPattern(
        "terminated",
        Role.CONSEQUENCE,
        r"Received SIGTERM|got signal: 15|Received (Signals\.SIGTERM|15) death signal|CANCELLED AT",
        "The job was sent SIGTERM.",
        "Launchers do that when one rank has failed, and schedulers when they cancel a job. Look there.",
    ),
)


def squeeze(text: str) -> str:
    """Remove all white space from ``text``."""
    return "".join(text.split())


def find(text: str) -> ErrorPattern | None:
    """Return the first entry of the table that matches ``text``, if any."""
    squeezed = squeeze(text[-_MAX_SEARCHED_CHARS:])
    return next((known for known in PATTERNS if known.regex.search(squeezed)), None)
