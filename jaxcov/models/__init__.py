"""The graph, its Flax module, importers, the zoo and training."""
