"""What the source says about the line that called a collective."""

import textwrap

import pytest

from lightning_collguard.guarding.probes import evidence, source


@pytest.fixture
def script(tmp_path):
    def write(text):
        """Return the path of a file with ``text``, and the number of its line that holds ``here()``."""
        path, text = tmp_path / "job.py", textwrap.dedent(text).strip()
        path.write_text(text)
        return str(path), text[: text.index("here()")].count("\n") + 1

    return write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if trainer.is_global_zero:\n  here()", True),
        ("if rank == 0:\n  pass\nelse:\n  here()", True),
        ("if master_process and step % 10 == 0:\n  here()", True),
        ("verbose = dist.get_rank() == 0\ndef log():\n  if verbose:\n    here()", True),
        ("def save():\n  if self.global_rank != 0:\n    return\n  here()", True),
        ("for batch in loader:\n  if local_rank:\n    continue\n  here()", True),
        ("def save():\n  if rank: return\n  here()", True),
        ("if rank == 0:\n  pass\nelif best:\n  pass\nelse:\n  here()", True),
        ("if (best and  # only once\n    rank == 0\n):\n  here()", True),
        ("self.verbose = (rank == 0)\nif self.verbose:\n  here()", True),
        ("loader = make(shuffle=rank == 0)\nif loader:\n  here()", False),
        ("def save():\n  if best: return rank\n  here()", False),
        ("if best:  # on any rank\n  here()", False),
        ("if rank.is_late:\n  here()", False),
        ("if rank == 0:\n  pass\nhere()", False),
        ("if here() and rank == 0:\n  pass", False),
        ("if rank == 0:\n  def later():\n    here()", False),
        ("verbose = level > 0\nif verbose:\n  here()", False),
        ("if lora_rank > 8:\n  here()", False),
        ("if rank == 0:\n  here() +", False),
    ],
)
def test_a_test_of_the_rank(script, text, expected):
    assert source.surroundings(*script(text)).under_rank_test is expected


@pytest.mark.parametrize(
    ("text", "blocks", "passed"),
    [
        ("for epoch in a:\n  with b:\n    while c:\n      here()", (3, 2, 1), ()),
        ("for epoch in a:\n  for batch in b:\n    pass\n  here()", (1,), (2,)),
        ("for batch in b:\n  pass\ntry:\n  pass\nfinally:\n  here()", (), (1,)),
        ("for batch in b:\n  pass\nif best:\n  here()", (), ()),
        ("def f():\n  for batch in b:\n    pass\n  if not best:\n    return\n  here()", (), ()),
        ("for batch in b:\n  pass\ndef f():\n  here()", (), ()),
    ],
)
def test_the_loops_around_a_line_and_before_it(script, text, blocks, passed):
    found = source.surroundings(*script(text))
    assert (found.blocks, found.passed_loops) == (blocks, passed)


@pytest.mark.parametrize(("guard", "leads_there"), [("with lock", True), ("if best", False)])
def test_a_callers_loop_leads_to_a_call_only_if_no_test_lies_between(script, guard, leads_there):
    path, line = script(f"def save():\n  {guard}:\n    here()\nfor batch in loader:\n  pass\nsave()")
    site = evidence.describe_call("barrier", [(path, line, "save"), (path, 6, "<module>")])
    assert site.passed_loops == ((f"{path}:4 in <module>",) if leads_there else ())


def test_a_call_is_found_only_if_it_is_the_only_one(script):
    path, line = script("def outer():\n  def inner():\n    dcp.here()\nstart()\nstart()")
    assert source.only_call_of("here", [path]) == (path, line, "inner")
    assert source.only_call_of("start", [path]) is None
