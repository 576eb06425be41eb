"""Holds what depends on the internals of torch, Lightning or CPython, so that a release has one place to break."""
