"""Finds out what a process can see of itself and of its host."""
