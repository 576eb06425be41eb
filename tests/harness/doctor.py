"""Run ``collguard doctor`` as the ranks of a job, and read its report."""

import json
import os
import sys

from harness.training import line_up
from lightning_collguard import cli


def doctor(flags=(), sabotage=None):
    line_up()
    if sabotage:
        sabotage(int(os.environ["RANK"]))
    sys.exit(cli.main(["doctor", "--timeout=8", *flags]))


def report(job):
    output = (job.folder / "process-0.log").read_text()
    return json.JSONDecoder().raw_decode(output, output.index('{\n "format"'))[0]


def findings(job):
    return [finding for step in report(job)["steps"] for finding in step["findings"] if finding["serious"]]
