"""Timings of jaxcov beside PyTorch, on the same cores in one run."""
