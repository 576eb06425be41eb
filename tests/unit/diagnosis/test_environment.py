"""Each start-up check, on made-up hosts."""

from dataclasses import replace

import pytest

from lightning_collguard.diagnosis import environment

HEALTHY = environment.HostInfo(
    rank=0,
    host="a",
    host_key="a",
    backend="nccl",
    settings={"torch": "2.9"},
    interface="eth0",
    address="10.0.0.1",
    interfaces=("lo", "eth0"),
    route="eth0",
    infiniband=True,
    shm=2**33,
    gpu="gpu-0",
)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({}, None),
        ({"memlock": 65536}, "ulimit -l"),
        ({"memlock": 65536, "infiniband": False}, None),
        ({"shm": 64 * 2**20}, "64 MiB"),
        ({"gpu": "gpu-0"}, "share one GPU"),
        ({"settings": {"torch": "2.8"}}, "2.8 for rank 1 on b"),
        ({"settings": {"torch": "2.9", "NCCL_ALGO": "Ring"}}, "unset for rank 0"),
        ({"wanted": "ib0", "interface": "", "address": ""}, "NCCL_SOCKET_IFNAME=eth0"),
        ({"interface": "lo", "address": "127.0.0.1"}, "loopback"),
        ({"interface": "lo", "address": "127.0.0.1", "host_key": "a"}, None),
    ],
)
def test_each_check(change, said):
    other = replace(HEALTHY, **{"rank": 1, "host": "b", "host_key": "b", "gpu": "gpu-1", **change})
    found = [f"{each.problem} {each.fix}" for each in environment.check([HEALTHY, other])]
    assert len(found) == bool(said) and all(said in text for text in found)
