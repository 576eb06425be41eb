"""``RankSkew`` in a single process."""

import pytest
import torch

from lightning_collguard import RankSkew


def test_a_single_rank_is_its_own_median():
    assert RankSkew()(torch.tensor(0.5)) == {"slowest_rank": 0, "ratio": 1}


def test_a_negative_time_is_refused():
    with pytest.raises(ValueError, match="-1"):
        RankSkew().update(-1)
