"""Coverage criteria as pure functions over traces."""
