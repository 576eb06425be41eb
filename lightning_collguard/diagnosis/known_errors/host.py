"""This module lists the known errors of a host: its GPUs, its memory and disks, and whatever ends its processes."""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors.pattern import ErrorPattern

# Launchers report a rank's end with these words, as an exit code or as a signal.
EXIT_CODE = r"(exitcode:|terminated with code|exits with return code =)"
SIGNAL = r"(terminated with signal |died with <Signals\.)"

PATTERNS = (
    ErrorPattern(
        "shared-memory",
        r"creating shared memory segment|failed to extend /dev/shm|insufficient shared memory|"
        r"Call to posix_fallocate failed|(/dev/shm/|nccl-shm-).{0,80}?No space left on device|"
        r"out of shared memory|unable to (write to file|allocate shared memory).{0,30}torch_",
        "/dev/shm is full or too small, as a container's is by default. NCCL and loader workers both need it.",
        "Enlarge /dev/shm (Docker: --shm-size=8g or --ipc=host), or use fewer loader workers.",
    ),
    ErrorPattern(
        "nccl-memory",
        r"Failed to CUDA (calloc|malloc)( async)? \d+ bytes",
        "A GPU had no memory left for NCCL's buffers, which lie outside torch's cache.",
        "Leave room on that GPU: use a smaller batch, or call torch.cuda.empty_cache() before a group's first "
        "collective. Check for other processes on it.",
    ),
    ErrorPattern(
        "gpu-memory",
        r"(CUDA|HIP) out of memory|CUDA error: out of memory|Cuda failure.{0,6}out of memory",
        "A GPU ran out of memory.",
        "Use a smaller batch, activation checkpointing or sharding, and check for other processes on that GPU.",
    ),
    ErrorPattern(
        "gpu-fault",
        r"uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|NVRM: Xid",
        "A GPU or its link has failed.",
        "Take that host out of the job, and check dmesg and nvidia-smi -q there.",
    ),
    ErrorPattern(
        "cuda-error",
        r"device-side assert triggered|illegal memory access|CUDA error: (unspecified launch failure|misaligned)",
        "A CUDA kernel failed, for example on an index out of range.",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 to get the line that launched it.",
    ),
    ErrorPattern(
        "cuda-driver",
        r"CUDA driver version is insufficient|not supported in the installed CUDA driver|"
        r"NVIDIA driver on your system is too old",
        "The host's NVIDIA driver is older than the CUDA that torch or NCCL was built for.",
        "Update the driver, or install a torch that was built for the CUDA version that nvidia-smi shows.",
    ),
    ErrorPattern(
        "gpu-architecture",
        r"no kernel image is available for execution|(Cuda failure.{0,6}|CUDA error:) named symbol not found",
        "CUDA found no code for this GPU in torch, NCCL or an extension. "
        "Most often that library was built for other GPU models.",
        "Compare torch.cuda.get_arch_list() with the GPU's compute capability, and install a build that covers it.",
    ),
    ErrorPattern(
        "driver-mismatch",
        r"Driver/library version mismatch",
        "The host's NVIDIA kernel module and its libraries are of different versions, as after an update.",
        "Reboot that host, or reload the driver.",
    ),
    ErrorPattern(
        "topology",
        r"NCCL WARN Could not find (real path of|NET with id)",
        "NCCL could not work out how the host's GPUs and network adapters are connected.",
        "In a container or a virtual machine, check that /sys shows the PCI devices, and try a newer NCCL. "
        "On several hosts, check that all have the same adapters (NCCL_IB_HCA, NCCL_SOCKET_IFNAME).",
    ),
    ErrorPattern(
        "peer-access",
        r"peer access is not supported between|failed to open CUDA IPC handle",
        "Two GPUs of one host cannot reach each other's memory.",
        "Set NCCL_P2P_DISABLE=1, and from NCCL 2.24 also try NCCL_CUMEM_HOST_ENABLE=0.",
    ),
    ErrorPattern(
        "nvswitch",
        r"Failed to bind NVLink SHARP|(Error 802|Cuda failure).{0,6}system not yet initialized",
        "The host's NVSwitch is not set up: its Fabric Manager is down, or is misconfigured.",
        "Check the nvidia-fabricmanager service there. If only NVLink SHARP fails, set NCCL_NVLS_ENABLE=0.",
    ),
    ErrorPattern(
        "nvls",
        r"nvls\.cc:\d+ (\(\w+\) )?NCCL WARN Cuda failure",
        "NCCL could not set up NVLink SHARP (NVLS), which needs the host's NVSwitch and its Fabric Manager.",
        "Check the nvidia-fabricmanager service on that host, or set NCCL_NVLS_ENABLE=0.",
    ),
    ErrorPattern(
        "disk-full",
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "A disk is full.",
        "Free some space on the disks that hold the checkpoints and the temporary files (TMPDIR).",
    ),
    ErrorPattern(
        "open-files",
        r"Too many open files|received 0 items of ancdata",
        "A process reached its limit on open files. Sockets and the tensors that loader workers share count too.",
        "Raise `ulimit -n`, use fewer loader workers, or stop keeping batches after their step has ended.",
    ),
    ErrorPattern(
        "host-allocation",
        r"DefaultCPUAllocator: (can't allocate|not enough) memory|\[Errno 12\] Cannot allocate memory",
        "The host refused a process more memory.",
        "Give the job more memory, or use less. If the size is absurd and the line is in a broadcast or gather "
        "of objects, that call paired with another collective.",
    ),
    ErrorPattern(
        "host-memory",
        r"oom[-_]kill|Out of memory: Kill|OOMKilled|task \d+: Out Of Memory",
        "The kernel killed a process for lack of host memory.",
        "Give the job more memory, or save memory with fewer loader workers or sharded checkpoints.",
    ),
    ErrorPattern(
        "time-limit",
        r"DUE TO (TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "The scheduler ended the job.",
        "Requeue the job, and resume from the last checkpoint.",
    ),
    ErrorPattern(
        "hangup",
        r"Received (Signals\.SIGHUP|1) death signal|got signal: 1(?!\d)|closing signal SIGHUP",
        "The launcher got SIGHUP: its terminal closed, or its SSH session ended.",
        "Start the job in tmux or screen, or with setsid. nohup does not protect torchrun, which sets its own handler.",
    ),
    ErrorPattern(
        "worker-died",
        r"DataLoader worker \(pid.{1,40}?(is killed by signal|exited unexpectedly)",
        "A loader worker died.",
        "Check host memory and /dev/shm. Rerun with num_workers=0 to see any error of the dataset in full.",
    ),
    ErrorPattern(
        "killed",
        rf"{EXIT_CODE} -9(?!\d)|{SIGNAL}SIGKILL|Signal 9 \(SIGKILL\)|task \d+: Killed|line \d+: \d+ Killed",
        "A rank was killed with SIGKILL, which leaves no traceback. "
        "The kernel does that when host memory runs out, but so may a scheduler or a person.",
        "Look for an oom-kill in that host's dmesg, and at the scheduler's record of the job.",
        may_follow_timeout=True,
    ),
    ErrorPattern(
        "crashed",
        rf"{EXIT_CODE} -(11|7)(?!\d)|{SIGNAL}SIG(SEGV|BUS)|Segmentation fault|Bus error \(core",
        "A rank crashed in native code.",
        "Rerun with PYTHONFAULTHANDLER=1 to get its Python stack. After a bus error, check that /dev/shm has room.",
    ),
    ErrorPattern(
        "watchdog-stuck",
        r"watchdog got stuck for \d+ seconds|Heartbeat monitor timed out",
        "Torch's heartbeat monitor ended a rank whose NCCL watchdog was stuck in a CUDA or NCCL call, "
        "or was waiting for the GIL. Raising the collective timeout does not prevent that.",
        "Find what the rank was doing, with `py-spy dump --native`, and check dmesg on its host. "
        "If one long call is expected there, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.",
        may_be_remote=True,
        may_follow_timeout=True,
    ),
)
