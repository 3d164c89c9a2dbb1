"""jaxcov's own search: short attempts on slots, given to the seeds that may yet fail."""
