"""Finds replicas that should be equal and are not, from their fingerprints to the verdict."""
