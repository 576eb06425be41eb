"""Puts loaders, random generators and the Trainer's counters back where a checkpoint left them.

``fast_forward`` and ``ExactResume`` share the skip strategies in ``skip``. For a Trainer, ``recorder`` notes where the
loop stands, ``state`` stores that, and ``driver`` takes a new loop back there. Both act on each loader through a
``loader_tracker``. A *pass* is one ``iter(loader)``: usually an epoch, but a short loader may cycle within one.
"""
