"""Jobs that span two hosts, which share no report folder and no process table."""

import json
import os
import signal
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from harness import Rank, run, start, train
from harness.doctor import doctor, findings
from harness.gallery import is_killed, sleeps
from harness.jobs import restarting
from harness.network import two_hosts
from harness.resuming import Run
from harness.training import hardware, make_strategy
from lightning_collguard import CollGuard


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


def train_apart(options=None, **settings):
    train(options={"report_dir": f"host-{os.environ['JOB_HOST']}", **(options or {})}, **settings)


def reports(job, host):
    return [json.loads(path.read_text()) for path in sorted(job.folder.glob(f"host-{host}/incident-*.json"))]


def test_a_healthy_job(hosts, api):
    job = run(train_apart, api=api, world=4, hosts=hosts.place(2), pause=0.05).finished(quiet=True)
    assert job.report("stragglers.json")["world_size"] == 4


@pytest.mark.parametrize(("fault", "kind"), [(sleeps, "stalled"), (is_killed, "dead")])
def test_a_verdict_is_filed_on_every_host(hosts, fault, kind):
    job = run(
        train_apart, world=4, hosts=hosts.place(2), step=fault, guilty=[3], pause=0.1, options={"stall_timeout": 3}
    )
    assert all(job.codes) and not job.leftovers
    assert [[(each["kind"], each["culprits"]) for each in reports(job, host)] for host in (0, 1)] == [[(kind, [3])]] * 2


def marks(rank):
    if rank.at(8):
        rank.mark()


def test_a_partition_ends_the_job_on_both_sides_and_blames_nobody(hosts):
    job = start(train_apart, world=4, hosts=hosts.place(2), step=marks, steps=1000, pause=0.1, timeout=6)
    job.await_mark()
    hosts.partition()
    job.wait()
    assert all(job.codes) and not job.leftovers and job.ended - job.marked() < 6 + 20
    for host in (0, 1):
        (fatal,) = [each for each in reports(job, host) if each["fatal"]]
        assert fatal["kind"] in ("stalled", "transport") and fatal["culprits"] == [], job.gist


@pytest.mark.parametrize("silently", [True, False])
def test_the_loss_of_rank_0s_host_is_reported_by_the_other(hosts, silently):
    job = start(train_apart, world=4, hosts=hosts.place(2), step=marks, steps=1000, pause=0.1, timeout=6)
    job.await_mark()
    if silently:
        hosts.partition()
    for rank in (0, 1):
        os.kill(job.pid(rank), signal.SIGKILL)
    job.wait()
    (incident,) = reports(job, 1)
    assert all(job.codes) and not job.leftovers and set(incident["culprits"]) <= {0, 1}, job.gist
    assert "store" in incident["summary"] + incident["advice"], job.gist


def test_doctor_passes_two_hosts_that_reach_each_other(hosts):
    assert (
        "reach each other on eth0" in run(doctor, world=4, hosts=hosts.place(2), flags=["--mesh=2x2"]).finished().output
    )


@pytest.mark.parametrize(
    ("interfaces", "check", "said"),
    [
        (("stray0", "stray0"), "reach", "interface stray0: Network is unreachable"),
        (("eth0", "stray0"), "reach", "10.88.1.1, interface stray0: Connection refused"),
        (("eth0", "lo"), "loopback", "loopback interface lo"),
        (("eth0", "ib7"), "interface", "ib7 matches no interface"),
    ],
)
def test_doctor_names_a_wrong_interface_and_a_refused_connection(hosts, interfaces, check, said):
    if "refused" in said:
        hosts.refuse()
    job = run(doctor, hosts=hosts.place(1, interfaces), flags=["--json"])
    found = findings(job)[0]
    assert job.codes == [1, 1] and found["check"] == check and said in found["problem"]
    assert "GLOO_SOCKET_IFNAME=eth0" in found["fix"]


def test_a_guarded_job_warns_of_loopback_before_it_fails(hosts):
    job = run(train_apart, hosts=hosts.place(1, ("lo", "lo")), timeout=4)
    assert "would use the loopback interface" in job.output and all(job.codes)


def restarts(hang):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def hangs(trainer, *_):
        if hang and not attempt and trainer.global_step == 9 and trainer.global_rank == 1:
            time.sleep(1000)

    saver = ModelCheckpoint("saved", "step", every_n_train_steps=4, enable_version_counter=False)
    callbacks = [CollGuard(stall_timeout=4), LambdaCallback(on_train_batch_start=hangs), saver]
    checkpoint = "saved/step.ckpt" if attempt else None
    fitted = Run(
        "uneven stream", callbacks=callbacks, checkpoint=checkpoint, strategy=make_strategy("trainer"), **hardware()
    )
    Rank({}, {}).publish((attempt, fitted.weights))


def test_torchrun_restarts_a_job_that_the_guard_ended_and_it_resumes_exactly():
    job = run(restarts, hang=True, **restarting(1), deadline=200)
    assert job.codes == [0] and [(each["kind"], each["culprits"]) for each in job.incidents] == [("stalled", [1])], (
        job.gist
    )
    whole = run(restarts, hang=False, env={"TORCHELASTIC_RESTART_COUNT": "0"}).finished(quiet=True)
    assert job.result() == (1, whole.result()[1])
