"""jaxcov's own search, which gives many short attempts to the seeds that are likeliest to fail."""
