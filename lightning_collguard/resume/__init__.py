"""Puts loaders, random generators and the Trainer's counters back where a checkpoint left them.

Start with ``position``, which defines the one value that says where a loader stands. ``loader_tracker`` gives it out,
``stored`` writes and reads it, and ``restorer`` takes a loader back to it. ``checks`` says if that was not exact.
``trainer/`` and ``loop/`` decide when.
A *pass* is one ``iter(loader)``: usually an epoch, but a short loader may cycle within one.
"""
