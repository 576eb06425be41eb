"""This module lists the known errors of the connections between ranks."""

from __future__ import annotations

from lightning_collguard.diagnosis.known_errors.pattern import RUN_DOCTOR, ErrorPattern

_SET_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all hosts share, and check the firewall. "
    f"{RUN_DOCTOR}."
)
_COMPLETION = r"Got completion (from peer (?P<peer>[^<]{1,60})<\d+> )?with (error |status=)"

PATTERNS = (
    ErrorPattern(
        "infiniband-memory",
        r"ibv_(create_cq|create_qp|reg_mr\w*?) failed",
        "NCCL could not set up InfiniBand, most often because the limit on locked memory is too low.",
        "Set `ulimit -l unlimited` on every host (Docker: --ulimit memlock=-1). "
        "To confirm the cause, rerun with NCCL_IB_DISABLE=1, which is slower.",
    ),
    ErrorPattern(
        "infiniband-retries",
        rf"{_COMPLETION}(12(?!\d)|IBV_WC_RETRY_EXC_ERR)",
        "InfiniBand or RoCE ran out of retries towards a peer: that peer died, or the link or the GID is wrong.",
        "Read the peer's own log first. If it was running, test the link with ib_write_bw, "
        "and on RoCE check NCCL_IB_GID_INDEX. On a congested network, raise NCCL_IB_TIMEOUT.",
        may_be_remote=True,
        detail="The peer is {peer}.",
    ),
    ErrorPattern(
        "infiniband-transfer",
        rf"{_COMPLETION}(\d|IBV_WC_)",
        "A transfer over InfiniBand or RoCE failed. Status 4 is a protection error, often of GPUDirect RDMA; "
        "status 5 only follows an earlier failure.",
        "Find the first such line on any host. Rerun with NCCL_NET_GDR_LEVEL=0 to rule out GPUDirect, "
        "or with NCCL_IB_DISABLE=1 to rule out the adapter.",
        vague=True,
        detail="The peer is {peer}.",
    ),
    ErrorPattern(
        "infiniband-setup",
        r"(?<!INFO)Call to ibv_modify_qp failed",  # as an INFO line, it is a retry
        "NCCL could not connect two InfiniBand or RoCE adapters: the GID is wrong, or they have no route.",
        "Choose adapters that reach each other with NCCL_IB_HCA, and on RoCE check NCCL_IB_GID_INDEX with show_gids.",
    ),
    ErrorPattern(
        "fabric-transfer",
        r"NET/OFI Request \w+? completed with error",
        "A transfer over libfabric, as on EFA or Slingshot, failed. That also happens when the peer has died.",
        "Read the peer's own log first. If it was running, rerun with FI_LOG_LEVEL=warn for libfabric's reason.",
        may_be_remote=True,
    ),
    ErrorPattern(
        "address-family",
        r"ss1\.ss_family == ss2\.ss_family",
        "gloo chose an IPv4 address on one host, and an IPv6 address on another.",
        _SET_INTERFACE,
    ),
    ErrorPattern(
        "no-interface",
        r"no socket interface found|Unable to find (address|interface) for",
        "The network interface that is named in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME is not on that host.",
        _SET_INTERFACE,
    ),
    ErrorPattern(
        "refused",
        r"(NCCL WARN|socket(Start|Poll)Connect|Net:).{0,200}?(Connection refused|No route to host|"
        r"Network is unreachable|Connection timed out|Software caused connection abort)(?!,? [Rr]etrying)|"
        r"connectFullMesh failed|"
        r"gloo((?!willRetry=1).){0,200}?(Connection refused|No route to host|Network is unreachable)(?!,? [Rr]etrying)",
        "A rank could not connect to a peer. Usually the backend picked an "
        "interface that the other hosts cannot reach.",
        _SET_INTERFACE,
        may_be_remote=True,
    ),
    ErrorPattern(
        "port-taken",
        r"(server socket|code:-98|RuntimeError:(?=Address)).{0,200}?([Aa]ddress already in use|EADDRINUSE)",
        "MASTER_PORT is taken, often by ranks left over from an earlier run.",
        "End those processes, or choose another MASTER_PORT.",
    ),
)
