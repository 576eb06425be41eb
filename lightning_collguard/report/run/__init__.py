"""Follow a run across its restarts: record each attempt, add the records up, and present the result."""
