"""Users' own Flax modules: traced once with their layers marked, and cut into a graph."""
