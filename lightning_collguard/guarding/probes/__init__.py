"""What a process can see of itself and of its host."""
