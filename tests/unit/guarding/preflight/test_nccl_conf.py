"""NCCL's settings are found where NCCL finds them."""

import pytest
import torch

from lightning_collguard.diagnosis import environment
from lightning_collguard.guarding.preflight import host_info


@pytest.fixture
def system_file(tmp_path, monkeypatch):
    path = tmp_path / "nccl.conf"
    monkeypatch.setattr(host_info, "NCCL_SYSTEM_FILE", str(path))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("NCCL_CONF_FILE", "NCCL_SOCKET_IFNAME", "NCCL_ALGO", "NCCL_PROTO", "NCCL_NET"):
        monkeypatch.delenv(name, raising=False)
    return path


def collect(backend="nccl"):
    return host_info.collect(0, backend, torch.device("cpu"), "127.0.0.1")


def test_the_environment_wins_over_the_users_file_and_that_over_the_systems(system_file, tmp_path):
    system_file.write_text("# NCCL_BUFFSIZE=1\nNCCL_ALGO=Tree\nNCCL_PROTO=LL\nNCCL_NET=IB\nTORCH_NCCL_BLOCKING_WAIT=1")
    (tmp_path / ".nccl.conf").write_text("NCCL_ALGO=Ring\nNCCL_PROTO=Simple\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_PROTO", "LL128")
        info = collect()
    variables = {name: value for name, value in info.settings.items() if name in host_info.SETTINGS}
    assert variables == {"NCCL_ALGO": "Ring", "NCCL_PROTO": "LL128", "NCCL_NET": "IB"}
    assert info.files == {"NCCL_ALGO": str(tmp_path / ".nccl.conf"), "NCCL_NET": str(system_file)}


def test_a_wrong_interface_is_traced_to_its_file(system_file):
    system_file.write_text("NCCL_SOCKET_IFNAME=nowhere0\n")
    (finding,) = environment.absent_interface([collect()])
    assert f"NCCL_SOCKET_IFNAME=nowhere0 (set in {system_file})" in finding.problem


def test_gloo_reads_no_file(system_file):
    system_file.write_text("NCCL_ALGO=Tree\n")
    assert "NCCL_ALGO" not in collect("gloo").settings
