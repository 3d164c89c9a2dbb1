"""`mutate`: from a model and a test set to the scores of its mutants."""
