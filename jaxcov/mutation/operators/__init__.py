"""Operators that turn a model and a key into a mutant."""
