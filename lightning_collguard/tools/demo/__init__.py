"""The job of ``collguard demo``. Reports show its frames as the user's own."""
