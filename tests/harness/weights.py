"""A model whose weights are awkward to gather."""

import torch


def make_model(width=7):
    """Sizes that do not divide evenly, a buffer, and tied weights."""
    torch.manual_seed(0)
    inner = torch.nn.Sequential(torch.nn.Embedding(5, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 5))
    inner[2].weight = inner[0].weight
    return torch.nn.Sequential(torch.nn.Linear(width, 3), inner, torch.nn.Linear(3, 1))
