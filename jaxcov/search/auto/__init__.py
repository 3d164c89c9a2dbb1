"""jaxcov's own search: short attempts on lanes, given to the seeds that may yet fail."""
