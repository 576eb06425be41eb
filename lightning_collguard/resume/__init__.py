"""Putting loaders, random generators and the Trainer's counters back where a checkpoint left them."""
