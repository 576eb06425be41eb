"""What the guard makes of each backend, and of NCCL's recorder."""

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_collguard._internals.compat import backends
from lightning_collguard._internals.compat.flight_recorder import NcclRecorder, Recorder


def test_an_unknown_backend_is_not_taken_for_gloo():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        (backend,) = backends.live().values()
        assert type(backend) is backends.Backend and backend.recorder is None and backend.get_timeout() is None
        assert backend.name in ("fake", "custom")  # older torch releases give it no name of its own
        assert f"does not know the {backend.name} backend" in backend.why_not_extended()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("cls", "name"), [(backends.Nccl, "nccl"), (backends.Nccl2, "nccl2")])
def test_nccl_is_left_alone_under_blocking_wait_or_without_a_recorder(cls, name, monkeypatch):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)  # torch never records this group
    try:
        backend = cls(dist.group.WORLD, None, name)
        assert name == "nccl" or "no flight recorder for nccl2" in backend.why_not_extended()
        with monkeypatch.context() as environment:
            environment.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
            environment.setattr(backend, "_is_hooked", lambda: True)
            assert backend.recorder is None and backend.timeouts_are_catchable
            assert backend.why_not_extended().startswith("TORCH_NCCL_BLOCKING_WAIT")
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("text", "is_backends"),
    [
        ("NCCL operation timed out", True),
        ("NCCL Async Error: remote process exited", True),
        ("NCCL AllReduce failed: unhandled system error", True),
        ("[gloo/transport/tcp/pair.cc:534] Connection closed by peer", True),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_a_backends_own_errors_are_recognised(text, is_backends):
    assert backends.is_backend_error(RuntimeError(text)) == is_backends


def entry(name, collective, p2p, *, retired):
    return {
        "pg_id": 0,
        "process_group": ("0", "default_pg"),
        "collective_seq_id": collective,
        "p2p_seq_id": p2p,
        "profiling_name": name,
        "is_p2p": any(word in name for word in ("send", "recv", "coalesced")),
        "retired": retired,
        "state": "completed" if retired else "scheduled",
        "input_sizes": [],
        "input_dtypes": [],
    }


def in_flight(recorder, entries, enqueued, completed):
    status = {"0": {"last_enqueued_collective": enqueued, "last_completed_collective": completed}}
    return [each.name for each in recorder.parse({"entries": entries, "pg_status": status}) if each.in_flight]


NCCL = NcclRecorder("nccl", "_dump_nccl_trace")


def batch(number, *, over):
    parts = [entry(name, 4, number, retired=False) for name in ("nccl:send 0->1", "nccl:recv 0<-1")]
    return [*parts, entry("nccl:coalesced", 4, number, retired=over)]


def test_the_parts_of_a_finished_batch_are_not_in_flight():
    hangs = entry("nccl:all_reduce", 5, 1, retired=False)
    assert in_flight(NCCL, [*batch(1, over=True), hangs], 5, 1) == ["all_reduce"]
    assert in_flight(NCCL, batch(1, over=True) + batch(2, over=False), 2, 1) == ["send 0->1", "recv 0<-1", "coalesced"]


def test_a_collective_is_seen_when_its_number_equals_that_of_the_last_send():
    entries = [*batch(5, over=True), entry("nccl:all_reduce", 5, 5, retired=False)]
    assert in_flight(NCCL, entries, 5, 5) == ["all_reduce"]


def test_a_collective_that_was_captured_into_a_graph_is_not_in_flight():
    assert in_flight(NCCL, [entry("nccl:all_reduce", 5, 0, retired=False)], 4, 4) == []


def test_on_nccl2_an_entry_is_in_flight_until_it_is_retired():
    entries = [entry("nccl2:all_reduce", 1, 0, retired=True), entry("barrier", 2, 0, retired=False)]
    assert in_flight(Recorder("nccl2", "_dump_fr_trace"), entries, 0, 0) == ["barrier"]
