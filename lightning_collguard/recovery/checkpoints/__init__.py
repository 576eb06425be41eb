"""Keeps the folder of checkpoints: makes each appear there whole, and checks it when it is read."""
