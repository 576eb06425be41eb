"""Defines the messages that cross the store, and their encoding."""
