"""From the files and modules of other frameworks to a graph, and from trained weights back."""
