"""What depends on the internals of torch, Lightning or CPython, so that a new release has one place to break."""
