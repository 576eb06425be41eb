"""The errors that the guard knows: one table for live jobs and for logs.

Patterns are matched with all white space removed, from them and from the text, so that rewrapped lines still match.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Role = Literal["cause", "wait", "echo"]
"""A real error; a timeout on a rank that only waited; or what follows from another rank's end."""


@dataclass(frozen=True)
class ErrorPattern:
    name: str
    role: Role
    pattern: str
    cause: str
    advice: str

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.pattern.replace(" ", ""))


_DOCTOR = "Run `collguard doctor` the way you launch the job"
_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all hosts share, and check the firewall. "
    f"{_DOCTOR}."
)
_LATE = (
    "Look at the ranks that did not report: one is slow (a resume, a save, its data), stuck, or in another collective. "
    "A longer timeout helps only a slow one. CollGuard or guard() would name the rank and its line."
)
_FIND_PEER = "Find the rank that ended first, and read its own output and its host's system log (dmesg)."

# The first that matches a line wins, so specific signs come before general ones.
PATTERNS = (
    ErrorPattern(
        "guard",
        "cause",
        r"collguard: .{5,80}; ending the job",
        "The guard ended the job.",
        "Read its report: `collguard show` on the job's log folder.",
    ),
    ErrorPattern(
        "detail-debug",
        "cause",
        r"does not support allgather_into_tensor_coalesced|Backend nccl is missing implementation of split",
        "TORCH_DISTRIBUTED_DEBUG=DETAIL wraps NCCL in a backend that cannot do "
        "what sharded tensors need, such as full_tensor().",
        "Unset TORCH_DISTRIBUTED_DEBUG, or gather with lightning_collguard.full_tensor, which works under it.",
    ),
    ErrorPattern(
        "infiniband-memory",
        "cause",
        r"ibv_(create_cq|create_qp|reg_mr\w*?) failed",
        "NCCL could not set up InfiniBand, most often because the limit on locked memory is too low.",
        "Set `ulimit -l unlimited` on every host (Docker: --ulimit memlock=-1). "
        "NCCL_IB_DISABLE=1 confirms it, at a cost in speed.",
    ),
    ErrorPattern(
        "shared-memory",
        "cause",
        r"creating shared memory segment|failed to extend /dev/shm|insufficient shared memory|"
        r"out of shared memory|unable to (write to file|allocate shared memory).{0,30}torch_",
        "/dev/shm is full, and NCCL and loader workers both need it.",
        "Enlarge it (Docker: --shm-size=8g or --ipc=host), or use fewer loader workers.",
    ),
    ErrorPattern(
        "duplicate-gpu",
        "cause",
        r"Duplicate GPU detected",
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Start one rank per GPU, and select the device by the local rank before the first collective.",
    ),
    ErrorPattern(
        "no-interface",
        "cause",
        r"no socket interface found|Unable to find (address|interface) for",
        "The network interface that is named in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is not on that host.",
        _INTERFACE,
    ),
    ErrorPattern(
        "refused",
        "cause",
        r"(NCCL WARN|socket(Start|Poll)Connect|Net:).{0,200}?(Connection refused|No route to host|"
        r"Network is unreachable|Connection timed out|Software caused connection abort)|connectFullMesh failed|"
        r"gloo.{0,200}?(Connection refused|No route to host|Network is unreachable)",
        "A rank could not connect to a peer. Usually the backend picked an "
        "interface that the other hosts cannot reach.",
        _INTERFACE,
    ),
    ErrorPattern(
        "port-taken",
        "cause",
        r"(server socket|code:-98).{0,200}?([Aa]ddress already in use|EADDRINUSE)",
        "MASTER_PORT is taken, often by ranks left over from an earlier run.",
        "End those processes, or choose another MASTER_PORT.",
    ),
    ErrorPattern(
        "size-mismatch",
        "cause",
        r"op\.preamble\.length <= op\.nbytes|Detected mismatch between collectives|inconsistent \d+ params",
        "Ranks passed different shapes to one collective, or were in different collectives.",
        "Make every rank call the same collectives in the same order, with the same shapes.",
    ),
    ErrorPattern(
        "garbled",
        "cause",
        r"Tried to allocate more than 1EB",
        "An exchange of objects read garbage as a size, so it had paired with another collective.",
        "Look for a save, gather or broadcast that only some ranks call.",
    ),
    ErrorPattern(
        "unused-parameters",
        "cause",
        r"Expected to have finished reduction|parameters that were not used in producing the loss",
        "Some parameters got no gradient in a step, and DDP was still waiting for them.",
        "Use them in the loss on every rank, freeze them, or pass find_unused_parameters=True.",
    ),
    ErrorPattern(
        "gpu-memory",
        "cause",
        r"CUDA out of memory|CUDA error: out of memory|Cuda failure.{0,6}out of memory",
        "A GPU ran out of memory.",
        "Use a smaller batch, activation checkpointing or sharding, and check for other processes on that GPU.",
    ),
    ErrorPattern(
        "gpu-fault",
        "cause",
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|NVRM: Xid",
        "A GPU or its link has failed.",
        "Take that host out of the job, and check dmesg and nvidia-smi -q there.",
    ),
    ErrorPattern(
        "cuda-error",
        "cause",
        r"device-side assert triggered|illegal memory access",
        "A CUDA kernel failed, for example on an index out of range.",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 to get the line that launched it.",
    ),
    ErrorPattern(
        "disk-full",
        "cause",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk is full.",
        "Free space where checkpoints and temporary files (TMPDIR) go.",
    ),
    ErrorPattern(
        "host-memory",
        "cause",
        r"oom[-_]kill|Out of memory: Kill|OOMKilled|task \d+: Out Of Memory",
        "The kernel killed a process for lack of host memory.",
        "Give the job more memory, or use less: fewer loader workers, sharded checkpoints.",
    ),
    ErrorPattern(
        "time-limit",
        "cause",
        r"DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "The scheduler ended the job.",
        "Requeue it, and resume from the last checkpoint.",
    ),
    ErrorPattern(
        "worker-died",
        "cause",
        r"DataLoader worker \(pid.{1,40}?(is killed by signal|exited unexpectedly)",
        "A loader worker died.",
        "Check host memory and /dev/shm. With num_workers=0 an error of its own would show in full.",
    ),
    ErrorPattern(
        "killed",
        "cause",
        r"exitcode: -9\b|exitcode: -9\D|terminated with (code -9|signal SIGKILL)|"
        r"Signal 9 \(SIGKILL\)|task \d+: Killed|line \d+: \d+ Killed",
        "A rank was killed with SIGKILL, which leaves no traceback. "
        "The kernel does that when host memory runs out, but so may a scheduler or a person.",
        "Look for an oom-kill in that host's dmesg, and at the scheduler's record of the job.",
    ),
    ErrorPattern(
        "crashed",
        "cause",
        r"exitcode: -(11|7)\D|terminated with (code -11|signal SIG(SEGV|BUS))|Segmentation fault",
        "A rank crashed in native code.",
        "Rerun with PYTHONFAULTHANDLER=1 to get its Python stack.",
    ),
    ErrorPattern(
        "nccl-usage",
        "cause",
        r"NCCL [Ee]rror.{0,200}?invalid usage|ncclInvalidUsage",
        "NCCL refused a call as invalid. The message alone does not say why.",
        "Check that each rank has its own GPU, that peers are numbered as the call "
        "expects, and that every rank of the group takes "
        "part in its first send or receive. NCCL_DEBUG=WARN gives NCCL's reason. "
        f"{_DOCTOR}, with --mesh, to try each group.",
    ),
    ErrorPattern(
        "nccl-system",
        "cause",
        r"unhandled system error|ncclSystemError",
        "A system call failed inside NCCL. The usual causes are an interface that other hosts cannot "
        "reach, a low limit on locked memory, and a small /dev/shm.",
        f"Rerun with NCCL_DEBUG=WARN for the call that failed. {_DOCTOR}: it checks all three.",
    ),
    ErrorPattern(
        "ray-report",
        "cause",
        r"(ray\.train\.report|SynchronizationActor).{0,120}?has not been called by all",
        "Only some workers called ray.train.report, which waits for all.",
        "Call it on every worker, unconditionally.",
    ),
    ErrorPattern(
        "rendezvous",
        "wait",
        r"waiting for clients\. \d+/\d+ clients joined|client socket has (timed out|"
        r"failed to connect to any)|in store based barrier|Rendezvous(Timeout|Connection)Error",
        "The ranks never all met: some did not start, or cannot reach the host that holds the store.",
        f"Check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size. {_DOCTOR}.",
    ),
    ErrorPattern(
        "store-timeout",
        "wait",
        r"wait timeout after|Socket Timeout|store->get\(.{1,40}?got error",
        "Ranks waited in the job's store for a peer that did not come, as when a "
        "group's first collective is not called by all.",
        _LATE,
    ),
    ErrorPattern(
        "watchdog",
        "wait",
        r"Watchdog caught collective operation timeout|WorkNCCL\(.{0,200}?ran for \d+ milliseconds before timing out",
        "NCCL's watchdog ended ranks that had waited too long in a collective. "
        "It fires on those that waited, not on the one at fault.",
        _LATE,
    ),
    ErrorPattern(
        "gloo-timeout",
        "wait",
        r"Timed out waiting \d+ms for (send|recv)|"
        r"failed to pass monitoredBarrier|Application timeout caused pair closure",
        "gloo timed out on ranks that waited in a collective. It fires on those that waited, not on the one at fault.",
        _LATE,
    ),
    ErrorPattern(
        "peer-gone",
        "echo",
        r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|"
        r"NCCL communicator was aborted|Did the remote server shutdown|(gloo|"
        r"TCPStore|Dist\w+Error).{0,200}?Broken pipe",
        "These ranks lost their connection to a peer, which had ended first.",
        _FIND_PEER,
    ),
    ErrorPattern(
        "terminated",
        "echo",
        r"Received SIGTERM|got signal: 15|Received (Signals\.SIGTERM|15) death signal|CANCELLED AT",
        "The job was sent SIGTERM.",
        "Launchers do that when one rank has failed, and schedulers when they cancel a job. Look there.",
    ),
)

VAGUE = frozenset({"nccl-usage", "nccl-system"})
"""These give way to any specific cause, even one that comes later."""


def squeeze(text: str) -> str:
    return "".join(text.split())


def find(text: str) -> ErrorPattern | None:
    squeezed = squeeze(text if len(text) < 8000 else text[-8000:])
    return next((sign for sign in PATTERNS if sign.regex.search(squeezed)), None)
