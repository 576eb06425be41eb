"""``collguard show`` on real jobs, and ``collguard demo``."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from harness import gallery, run, start, train
from harness.abilities import needs_gloo_timeouts
from harness.jobs import ENV, until
from lightning_collguard import cli


@pytest.fixture(scope="module")
def stalled():
    return run(train, step=gallery.sleeps, options={"stall_timeout": 2})


def test_incidents_read_as_they_did_live_and_hosts_are_merged(stalled, tmp_path, capsys):
    shutil.copytree(stalled.folder / "collguard", tmp_path / "other-host")
    assert cli.main(["show", str(stalled.folder), str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("ending the job") == 1
    assert shown.startswith("1 attempt in ") and "rank 1 stalled" in shown.splitlines()[2]
    assert all(line in stalled.output for line in shown[shown.index("collguard: rank 1") :].splitlines()[:5])
    assert cli.main(["show", "--json", str(stalled.folder), str(tmp_path)]) == 0
    assert [each["culprits"] for each in json.loads(capsys.readouterr().out)["incidents"]] == [[1]]


def waits_for_the_test(rank):
    if rank.strikes(30):
        until(lambda: os.path.exists("go"), 60)


def test_watch_follows_a_running_job_to_its_end(tmp_path, capsys):
    job = start(train, step=waits_for_the_test, steps=40)
    job.await_mark()
    command = [sys.executable, "-m", "lightning_collguard", "show", "--watch", str(job.folder)]
    with (
        open(tmp_path / "out", "w") as out,
        subprocess.Popen(command, env={**os.environ, **ENV}, stdout=out) as watcher,
    ):
        until(lambda: "waiting for" in (tmp_path / "out").read_text(), 30, required=False)
        (job.folder / "go").touch()
        job.wait().finished()
        assert watcher.wait(30) == 0
    assert "waits_for_the_test" in (tmp_path / "out").read_text() or "in until" in (tmp_path / "out").read_text()
    assert cli.main(["show", str(job.folder)]) == 0 and "own time" in capsys.readouterr().out


def test_the_reading_commands_start_without_torch():
    check = "import sys, lightning_collguard.cli; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], env={**os.environ, **ENV}, check=True, timeout=60)


@needs_gloo_timeouts
def test_the_demo(tmp_path):
    environment = {**os.environ, **ENV, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "lightning_collguard", "demo"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rescued step 24" in done.stderr and "bit for bit" in done.stdout
    assert "in upload_metrics" in done.stderr and "Traceback" not in done.stderr
