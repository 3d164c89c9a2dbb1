"""Model mutants: operators that damage a model, their scoring on a test set, and their reduction."""
