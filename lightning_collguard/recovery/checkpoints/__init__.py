"""The folder of checkpoints: how one appears there whole, and how it is checked when it is read."""
