"""``full_state_dict`` and ``full_tensor`` with no other ranks."""

import pytest
import torch

from harness.weights import make_model
from lightning_collguard import full_state_dict, full_tensor


def test_without_a_process_group():
    model = make_model()
    found = full_state_dict(torch.compile(model))
    torch.testing.assert_close(found, dict(model.state_dict()))
    assert found["0.weight"].data_ptr() != model[0].weight.data_ptr()
    assert full_tensor(found["0.weight"]) is found["0.weight"]
    with pytest.raises(TypeError, match="dict"):
        full_state_dict(found)
