"""Connects recovery to a Trainer: the ``Recovery`` callback."""
