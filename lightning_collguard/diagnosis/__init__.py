"""Pure functions that say what is wrong: from heartbeats, step times, hosts' settings or an error's text."""
