"""``stragglers.json``, its tables and its heatmap, from simulated step times."""

import numpy as np

from harness.timings import report_for, simulate
from lightning_collguard._internals.protocol.messages import Heartbeat, RankTimings, RankView, Timing
from lightning_collguard.report import console
from lightning_collguard.stragglers import heatmap, report_file, tables
from lightning_collguard.stragglers.windows import StragglerScores


def test_a_slow_host_of_two_is_named_with_the_time_lost():
    times = simulate(0, 16)
    times[8:, :, 1] += 0.025
    times[:8, :, 4] += 0.025
    report, _ = report_for([times])
    assert report["slow_hosts"] == ["node-1"] and {each["rank"] for each in report["stragglers"]} == set(range(8, 16))
    assert 0.15 < report["stragglers_cost"] < 0.22


def test_tables_are_bounded_and_names_stay_text():
    report, heat = report_for(
        [simulate(seed, 512, slow=(300, "data")) for seed in range(3)], host="<b>|x|</b> *a* [b](c)\n#"
    )
    text = tables.ranks_markdown(report)
    rows = [line for line in text.splitlines() if line.startswith("|")]
    assert len(rows) == 13 and "rank 300" in rows[2] and len({row.count("|") for row in rows}) == 1
    assert "<b>" not in text and "[b]" not in text and "*a*" not in text
    for step in range(1000):
        heat.add(step, np.ones(512))
    assert len(heat.columns) <= 64 and heatmap.draw(heat, [300], tables.brief_rank_table(report)).shape[0] < 600


def test_no_new_window_is_asked_for_while_the_last_is_on_its_way():
    scores, asked = StragglerScores(), []
    for now in (0, 3, 30):
        scores.request_window([RankView(Heartbeat(rank, steps=10 + 10 * now)) for rank in range(2)], now)
        asked.append(scores.step_times_until)
    assert asked == [10, 10, 310]


def advice_on_moving(windows):
    return [finding for finding in tables.findings(report_for(windows)[0]) if "moves between ranks" in finding]


def test_advice_needs_slowness_that_is_large_and_lasts():
    uneven = [simulate(seed, 8, moving="compute") for seed in range(4)]
    assert "Pack sequences" in advice_on_moving(uneven)[0]
    assert not advice_on_moving([times / 50 for times in uneven]), "a step of 2 ms is that uneven by chance"
    assert not advice_on_moving([*(simulate(seed, 1).repeat(8, axis=0) for seed in range(4)), uneven[0]])


def test_a_rank_that_was_late_in_a_resume_is_named():
    report, _ = report_for([simulate(0, 2)])
    assert tables.findings(report) == ["No rank holds the job back."]
    timings = {rank: RankTimings({"fast_forward": Timing(1, seconds)}) for rank, seconds in enumerate((0.1, 12.0))}
    late, steps = tables.findings({**report, "phases": report_file.phases(timings)})
    assert late.startswith("Rank 1 held the job back in fast_forward, for 12 s") and "no rank is slow" in steps


def test_the_time_lost_is_given_as_a_part_of_the_waiting():
    report, _ = report_for([simulate(0, 4, slow=(0, "host"))])
    text = console.render(tables.describe(report)).plain
    assert "of the waiting" in text and "Rank 0 prints and logs" in text
    median_rank_waited = report["median"]["wait"] * report["steps_scored"]
    assert 0 < report["time_lost"] * sum(report["wall_clock"].values()) < median_rank_waited
