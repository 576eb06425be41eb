"""Work out what is wrong, in pure functions, from heartbeats, hosts' settings or an error's text."""
