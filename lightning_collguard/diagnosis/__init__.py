"""Pure functions from evidence to conclusions. Nothing here reads a clock, a file or the network, or imports torch."""
