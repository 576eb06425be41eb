"""Runs from records of attempts: their shares, their advice, and how ``collguard show`` presents them."""

import json
import math
import shlex
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lightning_collguard import cli
from lightning_collguard._internals.protocol.messages import TimeUse
from lightning_collguard.report import console
from lightning_collguard.report.run import advice, record, summary, tables
from lightning_collguard.report.run.record import AttemptRecord, Ending, RecordedStraggler, Row

HOSTS = tuple(f"node-{index}.cluster" for index in range(8))
BEGAN = 1.7e9


def attempt(index, steps, ending=None, **fields):
    """Return an attempt of 1,000 s, which starts 100 s after the one before has ended."""
    first, last = steps or (None, None)
    rows = tuple(Row(rank, host, (("start_up", 0, 40),)) for rank, host in enumerate(HOSTS))
    base = AttemptRecord(id=f"id{index}", met=BEGAN + 1100 * index, before=10, seconds=990, hosts=HOSTS, rows=rows)
    spent = {"start_up": 40, "saves": 50}
    return replace(base, **{"first_step": first, "last_step": last, "ending": ending, "spent": spent, **fields})


def died(host, how="dead"):
    return Ending(how, culprits=(1,), hosts=(host,))


def run_of(*attempts):
    (run,) = summary.find_runs(attempts, BEGAN + 1e6)
    return run


def failing_on(*hosts, how="dead"):
    return run_of(*(attempt(n, (100 * n, 100 * n + 100), died(host, how)) for n, host in enumerate(hosts)))


def test_steps_beyond_a_later_start_are_redone():
    run = run_of(attempt(0, (0, 900)), attempt(1, (600, 1500)), attempt(2, None), attempt(3, (300, 1200)))
    assert [each.redone_steps for each in run.attempts] == [600, 900, 0, 0]
    found = {use.value: seconds for use, seconds in run.seconds.items() if seconds}
    assert found == {"training": 1200, "redone": 1500, "downtime": 300, "saves": 200, "start_up": 1100}
    assert [each.ending.how for each in run.attempts] == ["killed"] * 4


def test_a_resume_that_hides_its_step_goes_on_from_the_last_save():
    run = run_of(attempt(0, (0, 900), saved_step=800), attempt(1, (0, 100), resumed=True))
    assert run.attempts[1].steps == (800, 900) and run.attempts[0].redone_steps == 100
    assert "about 800-900" in console.render(tables.describe(run), 100).plain


@pytest.mark.parametrize(
    "second",
    [
        attempt(1, (0, 10), command="another script"),
        attempt(1, (5, 10), met=BEGAN + 100),
        attempt(1, (5, 10), command="another script", folder="elsewhere"),
    ],
    ids=["from scratch", "at the same time", "in another folder"],
)
def test_unrelated_jobs_are_separate_runs(second):
    assert len(summary.find_runs([attempt(0, (0, 10)), second], BEGAN)) == 2


seconds = st.floats(0, 3000)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            seconds, seconds, st.integers(0, 9), st.integers(0, 9), st.dictionaries(st.sampled_from(TimeUse), seconds)
        ),
        min_size=1,
        max_size=4,
    )
)
def test_the_shares_always_add_up(drawn):
    attempts = [
        attempt(n, (first, last), before=before, seconds=length, spent={use.value: s for use, s in spent.items()})
        for n, (before, length, first, last, spent) in enumerate(drawn)
    ]
    for run in summary.find_runs(attempts, BEGAN):
        assert sum(run.seconds.values()) == pytest.approx(run.wall) and min(run.seconds.values()) > -1e-9
        assert json.dumps(tables.as_json(run), allow_nan=False)


def test_only_a_host_that_stands_out_is_excluded():
    a, b, c, *_ = HOSTS
    assert advice.exclude_flag(advice.find_suspects(failing_on(a, b, a, a))) == "--exclude=node-0"
    for innocent in (failing_on(a), failing_on(a, b, c, a, b, c), failing_on(a, a, a, how="diverged")):
        assert advice.find_suspects(innocent) == []


def test_a_host_that_keeps_lagging_is_excluded_but_not_for_rank_0s_logging():
    def lagging(straggler):
        return run_of(*(attempt(n, (n, n + 1), stragglers=(straggler,)) for n in range(2)))

    assert "--exclude=node-3" in advice.sentences(lagging(RecordedStraggler(3, HOSTS[3], "compute")))[1]
    assert advice.find_suspects(lagging(RecordedStraggler(0, HOSTS[0], "host"))) == []


def test_a_failure_at_one_step_casts_doubt_on_the_host():
    run = run_of(*(attempt(n, (0, 77), died(HOSTS[1], "raised")) for n in range(3)))
    assert "failed at step 77 each time" in advice.sentences(run)[0]


def test_the_interval_is_youngs_and_a_stop_is_no_failure():
    run = run_of(attempt(0, (0, 900), saves=5), attempt(1, (900, 1800), Ending("stopped"), saves=5))
    interval = advice.best_interval(run)
    assert (interval.seconds, interval.steps) == (pytest.approx(math.sqrt(2 * 10 * 2000)), 200)
    assert advice.best_interval(run_of(attempt(0, (0, 900), Ending("stopped"), saves=5))) is None


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_page_and_the_flag(tmp_path, capsys):
    host = "<script>x</script> $(id) \x1b[2J"
    for n in range(2):
        ending = replace(died(host, "raised"), detail="<img src=x>")
        record.write(str(tmp_path / "attempts"), attempt(n, (n, n + 1), ending, rows=(Row(1, host),)))
    assert cli.main(["show", str(tmp_path), "--html", str(tmp_path / "run.html")]) == 0
    page = Page((tmp_path / "run.html").read_text())
    assert {"svg", "rect", "circle"} <= page.tags and not {"script", "img", "link"} & page.tags
    assert not {"src", "href"} & page.attributes and "<img src=x>" in page.text and "rank 1" in page.text
    assert cli.main(["show", str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown
    assert shlex.split(shown.partition("without it: ")[2].splitlines()[0]) == ["--exclude=<script>x</script> $(id)"]


def test_a_bad_record_is_named_and_the_rest_is_shown(tmp_path, capsys):
    record.write(str(tmp_path), attempt(0, (0, 10)))
    (good,) = (json.loads(path.read_text()) for path in tmp_path.iterdir())
    for name, change in {"newer": {"format": 2}, "odd": {"seconds": "long"}}.items():
        (tmp_path / f"attempt-{name}.json").write_text(json.dumps({**good, "id": name, **change}))
    assert cli.main(["show", str(tmp_path)]) == 0
    shown = capsys.readouterr()
    assert shown.out.startswith("1 attempt in") and "upgrade" in shown.err and "attempt-odd.json" in shown.err
    assert len(record.read_folder(str(tmp_path))) == 1


@pytest.mark.parametrize("flags", [["--html", "notes.txt"], ["--html", "--json"], ["--html", "taken/run.html"]])
def test_a_page_that_cannot_be_written_is_an_error(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    record.write("attempts", attempt(0, (0, 10)))
    (tmp_path / "taken").touch()
    assert cli.main(["show", ".", *flags]) == 2 and "html" in capsys.readouterr().err
