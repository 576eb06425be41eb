"""What the doctor reports, for results that real ranks on one host do not give."""

from lightning_collguard.diagnosis.environment import HostInfo
from lightning_collguard.tools.doctor import doctor_steps, links
from lightning_collguard.tools.doctor.collective_checks import CheckResult

JOB = [HostInfo(rank, f"node-{rank // 2}", str(rank // 2), address=f"10.0.0.{rank // 2}") for rank in range(6)]
PAIRS = [[0, 1], [2, 3], [4, 5]]


def results(seconds, errors=None):
    return {r: CheckResult("all_reduce", {"all_reduce": s}, (errors or {}).get(r)) for r, s in enumerate(seconds)}


def test_a_slow_group_is_a_warning_but_a_rank_that_came_early_is_not():
    step = doctor_steps.collectives("tp", PAIRS, JOB, results([0.1, 9, 0.1, 0.1, 1, 1]))
    (finding,) = step.findings
    assert step.ok and finding.ranks == (4, 5) and "10 times slower" in finding.problem


def test_a_real_error_leads_over_a_missed_deadline():
    errors = {2: "no answer within 5 s", 3: "Duplicate GPU detected"}
    step = doctor_steps.collectives("tp", PAIRS, JOB, results([0.1] * 6, errors))
    (finding,) = step.findings
    assert not step.ok and "for rank 3 on node-1" in finding.problem and "one rank per GPU" in finding.fix


def test_each_hosts_first_rank_tries_the_other_hosts():
    plan = links.plan(JOB, dict.fromkeys(range(6), 5000))
    assert {rank: [peer.rank for peer in peers] for rank, peers in plan.items()} == {0: [2, 4], 2: [4, 0], 4: [0, 2]}
