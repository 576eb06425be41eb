"""Saves: takes a snapshot with the other ranks, and writes it now and then, or after a fault."""
