"""``collguard doctor`` refuses bad arguments before it starts any rank."""

import pytest

from lightning_collguard import cli


@pytest.mark.parametrize(
    "flags", [["--mesh=2xx"], ["--mesh=0"], ["--mesh=2x3", "--ranks=4"], ["--timeout=0"], ["--ranks=0"]]
)
def test_bad_arguments(flags, capsys):
    assert cli.main(["doctor", *flags]) == 2 and flags[0].partition("=")[2] in capsys.readouterr().err
