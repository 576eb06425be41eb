"""A run across its restarts: the record of each attempt, what follows from those records, and how that is shown."""
