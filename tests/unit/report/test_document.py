"""Every renderer draws every kind of block, and reads none of its text as markup."""

import markdown as markdown_library
import pytest

from lightning_collguard.report import console, markdown, page
from lightning_collguard.report.document import Heading, Paragraph, Table, TimeChart, Verbatim

NAME = "<img src=x> *host* \x1b[2J"
BLOCKS = [
    Paragraph(NAME),
    Heading(NAME),
    Verbatim(f"first\n{NAME}"),
    Table(["host"], [[NAME]], marked={0}),
    Table((), [[NAME, 1]]),
    TimeChart([(NAME, 3.0, 0.5)]),
]


@pytest.mark.parametrize("block", BLOCKS)
def test_names_stay_text(block):
    text = console.render([block]).plain
    assert "<img src=x> *host*" in text and "\x1b" not in text
    for shown in (page.render([block]), markdown_library.markdown(markdown.render([block]), extensions=["tables"])):
        assert "img src=x" in shown and not [part for part in ("<img", "<em>", "\x1b") if part in shown]


def test_only_running_text_is_wrapped():
    words = "one two three"
    document = [Paragraph(words), Paragraph(), Paragraph(words, wraps=False), Table((), [[words]])]
    assert console.render(document, 8).plain.splitlines() == ["one two", "three", "", words, f"  {words}"]
