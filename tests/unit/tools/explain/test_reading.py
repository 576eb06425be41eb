"""Logs give the same explanation in each form in which people pass them on."""

import bz2
import gzip
import io
import lzma
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.logs import EXPECTED, LOGS, explain, gist
from lightning_collguard.tools.explain import reading


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


FORMS = {
    "as it is": str,
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "emptied while the job ran": lambda text: "\0" * 1001 + text,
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


LOG = (LOGS / "raised.log").read_text()


def read(data):
    problems = []
    return b"".join(reading.chunks(io.BytesIO(data), problems)), problems


@pytest.mark.parametrize("ending", ["🏖", " 🏖"])
def test_utf_16_that_ends_with_an_emoji(ending):
    assert read((LOG + ending).encode("utf-16"))[0].decode() == LOG + ending


@settings(max_examples=50)
@given(
    text=st.text(st.characters(exclude_categories=["C"]), max_size=40),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    compress=st.sampled_from([bytes, gzip.compress, bz2.compress, lzma.compress]),
)
def test_text_survives_any_encoding_and_compression(text, encoding, compress):
    data, problems = read(compress((LOG + text).encode(encoding)))
    assert data.decode("utf-8-sig") == LOG + text and not problems


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_a_compressed_file_that_is_cut_short_gives_what_it_has(compress):
    data, (problem,) = read(compress(LOG.encode())[:-4])
    assert data == LOG.encode() and "cut short" in problem


def test_utf_16_that_ends_inside_a_character():
    assert read(LOG.encode("utf-16")[:-1])[0].startswith(LOG[:-1].encode())
