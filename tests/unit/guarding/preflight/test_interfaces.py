"""Predicting the network interface that a backend will use."""

import pytest

from lightning_collguard.guarding.preflight import interfaces


@pytest.mark.parametrize(
    ("wanted", "picked"),
    [("", "ib0"), ("eth", "eth0"), ("=eth", ""), ("=eth1,ib0", "eth1"), ("^lo,docker,eth", "ib0"), ("^=lo", "docker0")],
)
def test_the_interface_that_nccl_would_pick(wanted, picked):
    addresses = {name: ["x"] for name in ("lo", "docker0", "eth0", "eth1", "ib0")}
    assert interfaces.pick_for_nccl(addresses, wanted).name == picked
