"""One rank's runtime: its threads, its state, and how it ends. ``docs/architecture.md`` shows how the parts fit."""
