"""Holds small helpers that know nothing of torch, Lightning or the guard."""
