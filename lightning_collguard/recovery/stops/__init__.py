"""Decides when the ranks save or stop: by the clock, for a signal, or for SLURM."""
