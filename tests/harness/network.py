"""Two hosts on one machine: network namespaces joined by a veth pair."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True, timeout=30)


class Hosts:
    """Each has ``eth0``, which joins them, and ``stray0``, whose addresses lead nowhere."""

    def __init__(self):
        self.names = [f"collguard-test-{os.getpid()}-{index}" for index in range(2)]

    def build(self):
        for name in self.names:
            ip("netns", "add", name)
        ip("-n", self.names[0], "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", self.names[1])
        for index, name in enumerate(self.names):
            ip("-n", name, "link", "add", "stray0", "type", "veth", "peer", "name", "stray1")
            ip("-n", name, "addr", "add", f"10.77.0.{index + 1}/24", "dev", "eth0")
            ip("-n", name, "addr", "add", f"10.88.{index}.1/24", "dev", "stray0")
            for link in ("lo", "eth0", "stray0"):
                ip("-n", name, "link", "set", link, "up")
            ip("-n", name, "link", "set", "stray1", "up")

    def place(self, per_host=1, interfaces=("eth0", "eth0")):
        """The ``hosts`` of a job."""
        return [
            (name, {"MASTER_ADDR": "10.77.0.1", "GLOO_SOCKET_IFNAME": interface, "JOB_HOST": str(index)})
            for index, (name, interface) in enumerate(zip(self.names, interfaces, strict=True))
            for _ in range(per_host)
        ]

    def refuse(self):
        """Host 0 takes host 1's ``stray0`` address for one of its own, where nothing listens."""
        ip("-n", self.names[0], "route", "add", "local", "10.88.1.0/24", "dev", "lo")

    def partition(self):
        """Packets vanish, and no connection is closed."""
        for index, name in enumerate(self.names):
            ip("-n", name, "neigh", "replace", f"10.77.0.{2 - index}", "lladdr", "02:00:00:00:00:99", "dev", "eth0")


@contextmanager
def two_hosts():
    hosts = Hosts()
    try:
        try:
            if not shutil.which("ip"):
                raise FileNotFoundError("ip")
            hosts.build()
        except (OSError, subprocess.SubprocessError):
            pytest.skip("cannot make network namespaces here")
        yield hosts
    finally:
        for name in hosts.names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, timeout=30)
