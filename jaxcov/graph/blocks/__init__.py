"""The blocks of a transformer: where they lie in a graph, and which neurons and states they have."""
