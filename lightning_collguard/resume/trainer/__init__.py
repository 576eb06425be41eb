"""Follows a Trainer's fit loop for ``ExactResume``, and takes a new loop back to a checkpoint's place."""
