"""The exit codes with which this package ends a job."""

EXIT_CODE = 86
"""The guard has ended the job, or its last save has failed."""
STOPPED_CODE = 85
"""The job has saved its state and stopped in order, and the same command will resume it."""
