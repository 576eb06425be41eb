"""This module lists the known errors that give no cause: NCCL's bare codes, timeouts, lost peers and retries."""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors.host import EXIT_CODE, SIGNAL
from lightning_collguard.diagnosis.known_errors.pattern import RUN_DOCTOR, ErrorPattern, ErrorRole

_FIND_LATE_RANK = (
    "Look at the ranks that did not report: one is slow (a resume, a save, its data), stuck, or in another collective. "
    "A longer timeout helps only if it is slow. CollGuard or guard() would name the rank and its line."
)
_FIND_PEER = "Find the rank that ended first, and read its own output and its host's system log (dmesg)."
_NCCL2_CALLS = (
    "operation|AllReduce|AllGather|AllToAll|Reduce|ReduceScatter|Broadcast|Gather|Barrier|Send|Recv|"
    "GroupStart|GroupEnd|split"
)
_NCCL2_FAILED = r"NCCL Async Error|Failed to (initialize NCCL communicator|get NCCL unique ID)|" + "|".join(
    f"NCCL {call} failed" for call in _NCCL2_CALLS.split("|")
)
"""The nccl2 backend's errors start like this. The calls are listed, since NCCL's info lines say "failed" too."""

_ASK_NCCL = f"Read the other ranks' logs, and rerun with NCCL_DEBUG=WARN for NCCL's reason. {RUN_DOCTOR}."

PATTERNS = (
    ErrorPattern(
        "nccl-usage",
        rf"(NCCL [Ee]rror|{_NCCL2_FAILED}).{{0,200}}?invalid usage|ncclInvalidUsage",
        "NCCL refused a call as invalid. The message alone does not say why.",
        "Check that each rank has its own GPU, that peers are numbered as the call "
        "expects, and that every rank of the group takes "
        "part in its first send or receive. NCCL_DEBUG=WARN gives NCCL's reason. "
        f"{RUN_DOCTOR}, with --mesh, to try each group.",
        vague=True,
    ),
    ErrorPattern(
        "nccl-system",
        r"unhandled system error|ncclSystemError",
        "A system call failed inside NCCL. The usual causes are an interface that other hosts cannot "
        "reach, a low limit on locked memory, and a small /dev/shm.",
        f"Rerun with NCCL_DEBUG=WARN for the call that failed. {RUN_DOCTOR}: it checks all three.",
        vague=True,
        may_follow_timeout=True,
    ),
    ErrorPattern(
        "launcher-lost",
        r"RendezvousClosedError|failed to send a keep-alive heartbeat",
        "This node's torchrun lost the rendezvous, because the launcher on another node had ended or was cut off.",
        "Read the log of the node that ended first. If this node came late, check --nnodes and --rdzv-id.",
        role=ErrorRole.CONSEQUENCE,
    ),
    ErrorPattern(
        "rendezvous",
        r"waiting for clients\. \d+/\d+ clients joined|client socket has (timed out|"
        r"failed to connect to any)|in store based barrier|Rendezvous(Timeout|Connection)Error|"
        r"Error: connect\(\) timed out|failed to connect/validate to host.{0,100}?- timed out",
        "The ranks did not all connect at start-up: some did not start, or cannot reach the host that holds the store.",
        f"Check that every node started, with the same MASTER_ADDR, MASTER_PORT and world size. {RUN_DOCTOR}.",
        role=ErrorRole.WAIT,
    ),
    ErrorPattern(
        "store-timeout",
        r"wait timeout after|Socket Timeout|"
        r"store->get\(.{1,40}?got error(?!: (Connection|Broken pipe|[Ff]ailed to recv))",
        "Ranks waited in the job's store for a peer that did not come, as when a "
        "group's first collective is not called by all of its ranks.",
        _FIND_LATE_RANK,
        role=ErrorRole.WAIT,
    ),
    ErrorPattern(
        "watchdog",
        r"Watchdog caught collective operation timeout|WorkNCCL\(.{0,200}?ran for \d+ milliseconds before timing out|"
        r"NCCL operation timed out|timeout - collective operation timed out|Timeout at NCCL work|"
        # Every rank gets the dump signal. Only one with work in flight was waiting.
        r"due to a collective timeout.{0,120}?enqueued NCCL work: (\d+), last completed NCCL work: (?!\1\D)-?\d",
        "NCCL's watchdog ended ranks that had waited too long in a collective. "
        "The error appears on the ranks that waited, not on the rank at fault.",
        _FIND_LATE_RANK,
        role=ErrorRole.WAIT,
    ),
    ErrorPattern(
        "gloo-timeout",
        r"Timed out waiting \d+ms for (send|recv)|"
        r"failed to pass monitoredBarrier|successfully reached monitoredBarrier|"
        r"Application timeout caused pair closure",
        "gloo timed out in a collective. The error appears on the ranks that waited, not on the rank at fault.",
        _FIND_LATE_RANK,
        role=ErrorRole.WAIT,
    ),
    ErrorPattern(
        "peer-gone",
        r"Connection (closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|"
        r"NCCL communicator was aborted|Did the remote server shutdown|[Ff]ailed to recv, got 0 bytes|"
        r"(gloo|TCPStore|Dist\w+Error|NCCL WARN|got error).{0,200}?Broken pipe",
        "These ranks lost their connection to a peer, which had ended first.",
        _FIND_PEER,
        role=ErrorRole.CONSEQUENCE,
    ),
    ErrorPattern(
        "nccl-failed",
        _NCCL2_FAILED,
        "A call to NCCL failed. The message alone does not say why, and the fault may be on another rank.",
        _ASK_NCCL,
        vague=True,
        may_follow_timeout=True,
    ),
    ErrorPattern(
        "nccl-cuda",
        r"unhandled cuda error|ncclUnhandledCudaError|NCCL WARN Cuda failure",
        "A CUDA call failed inside NCCL. The usual causes are a full GPU, a kernel that had failed before, "
        "and a driver that is too old.",
        _ASK_NCCL,
        vague=True,
        may_follow_timeout=True,
    ),
    ErrorPattern(
        "nccl-internal",
        r"NCCL [Ee]rror.{0,200}?(internal error|invalid argument)|ncclInternalError|ncclInvalidArgument",
        "A check failed inside NCCL. The message alone does not say why, and the fault may be on another rank.",
        _ASK_NCCL,
        vague=True,
        may_follow_timeout=True,
    ),
    ErrorPattern(
        "terminated",
        r"Received SIGTERM|got signal: 15|Received (Signals\.SIGTERM|15) death signal|CANCELLED AT",
        "The job was sent SIGTERM.",
        "Launchers do that when one rank has failed, and schedulers when they cancel a job. "
        "Read the other ranks' logs, and the scheduler's record of the job.",
        role=ErrorRole.CONSEQUENCE,
    ),
    ErrorPattern(
        "attempt-failed",
        r"collguard: attempt \d+ failed: (?!the command)",
        "`collguard run` reports that the attempt failed, for the reason in that line.",
        "Read the guard's report: `collguard show` on the job's log folder.",
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "checkpoint-failed",
        r"CheckpointException ranks:",
        "Some ranks could not save or load a sharded checkpoint. Their own errors are not in this part of the log.",
        "Pass the whole log. Each rank's traceback follows this line.",
        vague=True,
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "watchdog-ended",
        r"Some NCCL operations have failed or timed out|detected by watchdog at work|"
        r"dump signal (due to a collective timeout|from another rank)",
        "NCCL's watchdog ended the job after a timeout or an error, which this part of the log does not show.",
        "Pass the whole log of every rank. The lines that matter come before these.",
        vague=True,
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "interrupted",
        r"Received (Signals\.SIGINT|2) death signal|got signal: 2(?!\d)",
        "The launcher got SIGINT, as from Ctrl-C.",
        "If you pressed Ctrl-C because the job hung, add CollGuard or guard() and run it again.",
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "aborted",
        rf"{EXIT_CODE} -6(?!\d)|{SIGNAL}SIGABRT|Signal 6 \(SIGABRT\)|task \d+: Aborted",
        "A rank ended with SIGABRT, which NCCL's watchdog or an error in C++ can cause. "
        "The reason is not in this part of the log.",
        "Pass the whole log of every rank. The reason comes before the launcher's summary.",
        vague=True,
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "rank-failed",
        r"failed \(exitcode: [1-9]|ChildFailedError|Child process with PID \d+ terminated with code [1-9]|"
        r"exits with return code = [1-9]|task \d+: Exited with exit code|collguard: attempt \d+ failed: the command",
        "The launcher says only that a rank failed. That rank's own error is not in this part of the log.",
        "Pass the whole log of every rank. The error comes before the launcher's summary.",
        vague=True,
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "unresolved-host",
        r"network addresses of \((?P<host>[^,]{1,80}),\d+\) cannot be retrieved",
        "A rank could not resolve the name of the store's host. That is harmless if only the IPv6 lookup failed, "
        "and the job got further.",
        f"Set MASTER_ADDR to an address, or to a name that every host resolves. {RUN_DOCTOR}.",
        detail="The name is {host}.",
        role=ErrorRole.HINT,
    ),
    ErrorPattern(
        "connect-retries",
        r"(Connection refused|Connection timed out|No route to host),? [Rr]etrying|failed to connect, willRetry=1|"
        r"client socket has failed to connect to",
        "A rank had to retry a connection. That is harmless while a peer is still starting. "
        "If the job never got further, the peer is down or its address cannot be reached.",
        f"Check MASTER_ADDR, NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME and the firewall. {RUN_DOCTOR}.",
        role=ErrorRole.HINT,
    ),
)
