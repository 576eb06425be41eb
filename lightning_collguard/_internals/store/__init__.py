"""Everything that uses the job's c10d store."""
