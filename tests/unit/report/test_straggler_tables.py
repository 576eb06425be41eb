"""``stragglers.json``, its tables and its heatmap, from simulated step times."""

import numpy as np

from harness.timings import report_for, simulate
from lightning_collguard.coordinator.straggler_scores import StragglerScores
from lightning_collguard.protocol.messages import Heartbeat, RankView
from lightning_collguard.report import heatmap, tables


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
    assert len(heat.columns) <= 64 and heatmap.draw(heat, [300]).shape[0] < 600


def test_no_new_window_is_asked_for_while_the_last_is_on_its_way():
    scores, asked = StragglerScores(), []
    for now in (0, 3, 30):
        scores.request_window([RankView(Heartbeat(rank, steps=10 + 10 * now)) for rank in range(2)], now)
        asked.append(scores.step_times_until)
    assert asked == [10, 10, 310]
