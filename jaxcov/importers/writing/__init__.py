"""Writes trained weights back in the format in which the model came."""
