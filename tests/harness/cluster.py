"""A real SLURM of two nodes on this machine. It needs root, and SLURM's and munge's programs on the PATH.

Each cluster has a network, a process table and an /etc/hosts of its own, so it reaches nothing and leaves nothing.
"""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager

import psutil

from harness.jobs import ENV, until

NODES = ("n1", "n2")
_START = """
ip link set lo up
ip address add 127.0.0.9/8 dev lo  # SLURM resolves no name on a host whose only address is 127.0.0.1
mount --bind hosts /etc/hosts
munged --force --key-file="$PWD/key" --socket="$PWD/munge" --pid-file=munge.pid --log-file=munge.log --seed-file=seed
slurmctld -i
for node in n1 n2; do unshare --uts sh -c "hostname $node && slurmd -N $node -d $(command -v slurmstepd)"; done
touch started
while true; do sleep 1; done  # as process 1, the shell collects every orphan
"""


def _settings(folder):
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{socket.gethostname()}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # a requeued job waits for as long
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmctldLogFile": f"{folder}/controller.log",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "SlurmdLogFile": f"{folder}/%n.log",
        "PlugStackConfig": f"{folder}/no-plugins.conf",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "MinJobAge": 3600,
        "ReturnToService": 2,
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=2,batch_sched_delay=0",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    if plugins := os.environ.get("SLURM_PLUGIN_DIR"):  # for a SLURM that is not installed in its usual place
        settings["PluginDir"] = plugins
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [f"NodeName={node} NodeAddr=127.0.0.1 Port={7001 + index} CPUs=2" for index, node in enumerate(NODES)]
    lines += [
        "PartitionName=low Nodes=ALL Default=YES",
        "PartitionName=grace Nodes=ALL GraceTime=30",
        "PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF",
    ]
    return "\n".join(lines) + "\n"


class Cluster:
    def __init__(self, first_process, variables):
        self._enter = ["nsenter", f"--target={first_process}", "--net", "--mount", "--pid"]
        self._variables = variables

    def call(self, *command, cwd="/", env=None, check=True):
        """Run a command on the cluster's login node, and return its output."""
        done = subprocess.run(
            [*self._enter, f"--wd={cwd}", *map(str, command)],
            env={**self._variables, **(env or {})},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def describe(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self.call("scontrol", "show", "job", job)))

    def wait_for_end(self, job, seconds=500):
        """Return the job's description, once it has left the queue for good."""
        until(lambda: time.sleep(1) or not self.call("squeue", "--noheader", f"--jobs={job}"), seconds)
        return self.describe(job)

    def preempt(self):
        """Take both nodes for a moment."""
        self.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@contextmanager
def running(folder):
    (folder / "slurm.conf").write_text(_settings(folder))
    version = subprocess.run(["slurmd", "-V"], capture_output=True, text=True, check=True).stdout.split()[1]
    (folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if version >= "24.05" else "CgroupPlugin=cgroup/v1\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()} {' '.join(NODES)}\n")
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(64))
    for node in NODES:
        (folder / node).mkdir()
    variables = {**os.environ, **ENV, "SLURM_CONF": str(folder / "slurm.conf")}
    apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with subprocess.Popen([*apart, "bash", "-ec", _START], cwd=folder, env=variables) as outer:
        try:
            until((folder / "started").exists, 60)
            cluster = Cluster(psutil.Process(outer.pid).children()[0].pid, variables)
            until(lambda: cluster.call("sinfo", "-h", "-p", "low", "-o", "%D %t", check=False) == "2 idle", 60)
            yield cluster
        finally:
            outer.kill()
