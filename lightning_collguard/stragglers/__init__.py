"""Finds the ranks that slow a job down, from the timing of a step to the tables that show it."""
