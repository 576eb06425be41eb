"""What runs on the leader only: reading all heartbeats, deciding, and reporting."""
