"""Holds what the features share: the job's store, its messages, and the private names of torch and Lightning."""
