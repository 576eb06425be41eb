"""Connects recovery to a loop written with Fabric: the ``recover`` function."""
