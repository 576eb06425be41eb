"""Folding the frameworks' frames out of a traceback."""

import traceback

import pytest
import torch

from lightning_collguard.report import tracebacks


class Model(torch.nn.Module):
    def forward(self):
        raise ValueError("bad batch\n    with an indented second line")


def test_the_users_frames_and_the_error_stay_and_torchs_fold():
    with pytest.raises(ValueError) as caught:
        Model()()
    text = "\n".join(tracebacks.fold("".join(traceback.format_exception(caught.value))))
    assert "Model()()" in text and "in forward" in text and text.endswith("    with an indented second line")
    assert "... 2 frames in torch" in text and "module.py" not in text and "_call_impl" not in text


def test_an_error_raised_inside_a_framework_keeps_its_message():
    with pytest.raises(RuntimeError) as caught:
        torch.nn.Linear(2, 2)(torch.ones(3))
    lines = tracebacks.fold("".join(traceback.format_exception(caught.value)))
    assert lines[-2].endswith("frames in torch") and lines[-1].startswith("RuntimeError: ")
