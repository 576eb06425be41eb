"""Reads all heartbeats, decides, and reports. This runs on the leader only."""
