"""Holds the parts of a snapshot: what is copied to host memory, where it lies, and how the ranks meet for it."""
