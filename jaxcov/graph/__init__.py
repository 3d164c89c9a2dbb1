"""Operations, the graph, its Flax module, and models as users hold them."""
