"""Seeds, follows and skips batches inside a ``DataLoader``'s worker processes."""
