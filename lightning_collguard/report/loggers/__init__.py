"""Write to the job's own loggers, each in the forms that it shows natively."""
