"""Logs give the same explanation in each form in which people pass them on."""

import gzip
import textwrap

import pytest

from harness.logs import EXPECTED, LOGS, explain, gist


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


FORMS = {
    "as it is": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "broken bytes": lambda text: b"\xff\xc3(\0\0" + text.encode().replace(b"\n", b"\xe2\n"),
    "colours": each_line(lambda line: f"\x1b[31m{line}\x1b[0m"),
    "launcher prefix": each_line(lambda line: f"2026-01-01T00:00:00Z node-a: {line}"),
    "progress bars": each_line(lambda line: f"Epoch 0:  4%|#   | 4/100 [00:01<00:09]\r{line}"),
    "after a flood": lambda text: "[rank0]: step 1 failed with a timeout error, retrying\n" * 40_000 + text,
    "after an endless line": lambda text: "x" * 3_000_000 + "\n" + text,
    "rewrapped": each_line(lambda line: textwrap.fill(line, 72, drop_whitespace=True)),
    "cut at a column": each_line(lambda line: "\n".join(line[at : at + 80] for at in range(0, len(line), 80))),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EXPECTED)
def test_each_log_in_each_form(name, form):
    assert gist(explain(FORMS[form]((LOGS / f"{name}.log").read_text()))) == EXPECTED[name]
