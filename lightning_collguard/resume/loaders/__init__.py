"""Holds all that is particular to one data library, in one module for each."""
