"""Holds one rank's threads, its state, and how it ends. ``docs/architecture.md`` shows how the parts fit."""
