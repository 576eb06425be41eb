"""These logs are as people post them: a few lines, cut anywhere, on one line, and from any release of torch or NCCL.

The excerpts are made up, in the words of torch's and NCCL's messages. Their causes are model-labelled.
"""

import json

import pytest

from harness.logs import EXPECTED, LOGS, OLD_WATCHDOG, explain, gist
from lightning_collguard.diagnosis import known_errors

NCCL = "node-a:41:97 [0] misc/socket.cc:12 NCCL WARN "
RETRY = (
    "node-a:41:97 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34) after sleep\n"
)
GLOO_RETRY = (
    "[gloo/transport/tcp/debug_logger.cc:9] ERROR failed to connect, willRetry=1, error=SO_ERROR: Connection refused\n"
)
UNRESOLVED = "[c10d] The IPv6 network addresses of (node-a, 29500) cannot be retrieved (gai error: -2).\n"
COMPLETION = f"{NCCL}NET/IB: Got completion from peer 198.51.100.7<40112> with "
DUMP_SIGNAL = (
    "[rank{}]:[E302 04:10:11.0 ProcessGroupNCCL.cpp:1858] Received a dump signal due to a collective timeout from "
    "rank 0 and we will try our best to dump the debug info. Last enqueued NCCL work: {}, last completed NCCL work: {}."
    "This is most likely caused by incorrect usages of collectives\n"
)
MESSAGES = [
    ("no-such-gpu", "RuntimeError: CUDA error: invalid device ordinal"),
    ("no-nccl", "RuntimeError: Distributed package doesn't have NCCL built in"),
    ("cpu-tensor", "RuntimeError: No backend type associated with device type cpu"),
    ("not-launched", "ValueError: Default process group has not been initialized, please make sure to call"),
    ("rank-clash", f"{NCCL}Bootstrap Root : rank 1 of 8 ranks has already checked in"),
    ("cuda-after-fork", "RuntimeError: Cannot re-initialize CUDA in forked subprocess."),
    ("different-models", "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 4 params"),
    ("size-mismatch", "Message truncated : received 1024 bytes instead of 256"),
    ("reused-parameters", "RuntimeError: Expected to mark a variable ready only once."),
    ("worker-timeout", "RuntimeError: DataLoader timed out after 60 seconds"),
    ("infiniband-retries", f"{COMPLETION}error 12, opcode 0, len 0, vendor err 129"),
    ("infiniband-retries", f"{COMPLETION}status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129"),
    ("infiniband-retries", f"{NCCL}NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129"),
    ("infiniband-transfer", f"{COMPLETION}error 4, opcode 0, len 0, vendor err 81 (Send)"),
    ("infiniband-setup", f"{NCCL}Call to ibv_modify_qp failed with error Invalid argument"),
    ("refused", f"{NCCL}socketPollConnect: connect returned Connection refused, exceeded error retry count (35)"),
    ("refused", GLOO_RETRY.replace("willRetry=1", "willRetry=0")),
    ("port-taken", "RuntimeError: Address already in use"),
    ("shared-memory", "OSError: cannot write /dev/shm/cache: No space left on device"),
    ("disk-full", "OSError: [Errno 28] No space left on device"),
    ("cuda-error", "RuntimeError: CUDA error: unspecified launch failure"),
    ("cuda-driver", "Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
    ("peer-access", "Cuda failure 217 'peer access is not supported between these two devices'"),
    ("nvswitch", f"{NCCL}Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152"),
    ("open-files", "RuntimeError: received 0 items of ancdata"),
    ("host-allocation", "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
    ("hangup", "torch.distributed.elastic.multiprocessing.api.SignalException: Process 51 got signal: 1"),
    ("terminated", "torch.distributed.elastic.multiprocessing.api.SignalException: Process 51 got signal: 15"),
    ("interrupted", "WARNING:torch.distributed.elastic.agent.server.api:Received 2 death signal, shutting down"),
    ("watchdog-stuck", "[E ProcessGroupNCCL.cpp:1316] [PG 0 Rank 25] Heartbeat monitor timed out!"),
    ("nccl-cuda", "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:784, unhandled cuda error, NCCL version 2.7.8"),
    ("nccl-internal", "ncclInternalError: Internal check failed."),
    ("rendezvous", "RuntimeError: connect() timed out. Original timeout was 1800000 ms."),
    ("store-timeout", "RuntimeError: [1] is setting up NCCL, but store->get('0') got error: Socket Timeout"),
    ("peer-gone", "RuntimeError: [1] is setting up NCCL, but store->get('0') got error: Connection reset by peer"),
    ("topology", f"{NCCL}Could not find real path of /sys/class/pci_bus/0000:3b\nncclSystemError: System call failed"),
    ("topology", f"{NCCL}Could not find NET with id 0\nncclInternalError: Internal check failed."),
    ("driver-mismatch", f"{NCCL}nvmlInit_v2() failed: Driver/library version mismatch"),
    ("fabric-transfer", f"{NCCL}NET/OFI Request 0x7f00 completed with error. RC: 5."),
    ("address-family", "RuntimeError: [enforce fail at device.cc:276] ss1.ss_family == ss2.ss_family. 2 vs 10"),
    ("no-such-gpu", f"{NCCL}Cuda failure 101 'invalid device ordinal'"),
    ("cuda-after-fork", "RuntimeError: Lightning can't create new processes if CUDA is already initialized."),
    ("rank-clash", "ValueError: You set `devices=4` in Lightning, but the number of tasks per node configured in"),
    ("crashed", "Bus error (core dumped)"),
    ("gloo-timeout", "RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors while waiting"),
    ("launcher-lost", "torch.distributed.elastic.rendezvous.api.RendezvousClosedError"),
    ("launcher-lost", "The node 'b' has failed to send a keep-alive heartbeat due to RendezvousConnectionError."),
    ("checkpoint-damaged", "RuntimeError: PytorchStreamReader failed reading file data/3: file read failed"),
    ("checkpoint-damaged", "SafetensorError: Error while deserializing header: MetadataIncompleteBuffer"),
    ("checkpoint-mismatch", "RuntimeError: Error(s) in loading state_dict for Model:"),
    ("weights-only", "_pickle.UnpicklingError: Weights only load failed. This file can still be loaded"),
    ("gpu-architecture", "RuntimeError: CUDA error: no kernel image is available for execution on the device"),
    ("gpu-memory", "node-a:41:97 [0] transport/nvls.cc:157 NCCL WARN Cuda failure 2 'out of memory'"),
    ("killed", "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>."),
    ("unresolved-host", UNRESOLVED),
    ("connect-retries", RETRY),
    ("connect-retries", GLOO_RETRY),
]


@pytest.mark.parametrize("padding", [0, 300_000], ids=["every line", "by keywords"])
@pytest.mark.parametrize(("kind", "message"), MESSAGES, ids=[kind for kind, _ in MESSAGES])
def test_each_message_by_itself(kind, message, padding):
    found = explain("\n" * padding + message)
    assert (found["kind"], found["known"]) == (kind, True)


def on_one_line(text):
    return " ".join(text.splitlines())


def as_a_string(text):
    return json.dumps({"log": text})


@pytest.mark.parametrize("form", [str, on_one_line])
@pytest.mark.parametrize(
    ("name", "kind", "culprits", "said"),
    [
        ("infiniband-retries", "infiniband-retries", [], "The peer is 198.51.100.7."),
        ("shared-memory-old-nccl", "shared-memory", [], "/dev/shm"),
        ("nccl-buffer-allocation", "nccl-memory", [5], "NCCL's buffers"),
        ("terminal-closed", "hangup", [], "nohup does not protect torchrun"),
        ("watchdog-stuck", "watchdog-stuck", [1], "waiting for the GIL"),
        ("checkpoint-cut-short", "checkpoint-damaged", [1], "Use an older checkpoint"),
        ("nvls-setup", "nvls", [], "NCCL_NVLS_ENABLE=0"),
        ("ranks-taken-twice", "rank-clash", [0, 1], "two hosts have the same node rank"),
    ],
)
def test_each_excerpt(name, kind, culprits, said, form):
    found = explain(form((LOGS / "excerpts" / f"{name}.log").read_text()))
    assert (found["kind"], found["culprits"], found["other_errors"]) == (kind, culprits, [])
    assert said in f"{found['cause']} {found['advice']}"


@pytest.mark.parametrize("padding", [0, 300_000], ids=["every line", "by keywords"])
@pytest.mark.parametrize("path", sorted((LOGS / "posted").glob("*.log")), ids=lambda path: path.stem)
def test_each_log_in_the_shape_of_a_public_report(path, padding):
    """A file's name begins with its model-labelled kind."""
    assert explain("\n" * padding + path.read_text())["kind"] == path.name.partition(".")[0]


@pytest.mark.parametrize(
    ("frame", "error", "kind"),
    [
        ('torch/serialization.py", line 9, in _legacy_load', "UnpicklingError: invalid load key", "checkpoint-damaged"),
        ('torch/serialization.py", line 9, in _load', "ModuleNotFoundError: No module named 'a'", "exception"),
        ('multiprocessing/connection.py", line 9, in _recv', "EOFError", "exception"),
        ('torch/jit/_serialization.py", line 9, in load', "RuntimeError: failed locating file constants", "exception"),
    ],
)
def test_a_common_exception_is_known_only_by_where_it_was_raised(frame, error, kind):
    assert explain(f'Traceback (most recent call last):\n  File "/env/{frame}\n{error}\n')["kind"] == kind


@pytest.mark.parametrize("form", [on_one_line, as_a_string])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_whole_log_without_its_line_breaks(name, form):
    found = explain(form((LOGS / f"{name}.log").read_text()))
    assert gist(found) == EXPECTED[name] and found["first_error"]["line"] == 1


@pytest.mark.parametrize("retry", [RETRY, GLOO_RETRY, UNRESOLVED, f"{NCCL}Net : Connection refused, retrying\n"])
@pytest.mark.parametrize("name", ["raised", "watchdog", "killed-lightning"])
def test_a_retry_never_outranks_a_later_failure(name, retry):
    assert gist(explain(retry * 3 + (LOGS / f"{name}.log").read_text())) == EXPECTED[name]


def test_an_error_counts_when_its_traceback_was_cut_off():
    found = explain("[rank2]: ValueError: bad batch\n[rank0]: RuntimeError: Connection closed by peer [10.0.0.2]:1\n")
    assert gist(found) == ("exception", [2], [0], [1])


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("E0302 18:22:07.4 api.py:869] failed (exitcode: 1) local_rank: 3 (pid: 7) of binary: python", "rank-failed"),
        ("E0302 18:22:07.4 api.py:869] failed (exitcode: -6) local_rank: 3 (pid: 7) of binary: python", "aborted"),
        ("[rank: 1] Child process with PID 7 terminated with code 1. Forcefully terminating", "rank-failed"),
        ("[Rank 3] Some NCCL operations have failed or timed out.", "watchdog-ended"),
    ],
)
def test_the_end_of_a_log_is_not_passed_off_as_a_cause(text, kind):
    found = explain(text)
    assert (found["kind"], found["known"], found["culprits"]) == (kind, False, []) and "whole log" in found["advice"]


def test_a_lost_link_gives_way_to_the_peers_own_error():
    lost = f"[rank0]: {COMPLETION}status=12 opcode=0 len=0 vendor err 129 (Send)\n"
    assert gist(explain(lost + "[rank1]: RuntimeError: CUDA out of memory.\n")) == ("gpu-memory", [1], [0], [])
    assert explain(lost + "[rank0]: ncclRemoteError: A call failed\n")["kind"] == "infiniband-retries"


def test_a_watchdog_that_sticks_after_its_timeout_is_not_the_cause():
    stuck = (LOGS / "excerpts" / "watchdog-stuck.log").read_text()
    assert gist(explain(OLD_WATCHDOG.format(1, 7, "ALLREDUCE") + stuck)) == ("watchdog", [], [1], [0])


def test_a_rank_that_got_the_dump_signal_with_nothing_in_flight_is_the_suspect():
    text = DUMP_SIGNAL.format(0, 77, 76) + DUMP_SIGNAL.format(1, 76, 76) + DUMP_SIGNAL.format(2, 771, 77)
    assert gist(explain(text)) == ("watchdog", [], [0, 2], [1])


def test_different_sizes_in_one_collective_are_not_put_down_to_the_network():
    text = DUMP_SIGNAL.format(0, 7, 6) + "".join(
        OLD_WATCHDOG.format(rank, 7, f"ALLREDUCE, NumelIn={size}") for rank, size in enumerate([1, 4096])
    )
    found = explain(text)
    assert found["kind"] == "size-mismatch" and "1 on rank 0; 4096 on rank 1" in found["cause"]


def test_a_retry_is_no_cause_in_a_live_job():
    assert not known_errors.find(RETRY).explains_itself
