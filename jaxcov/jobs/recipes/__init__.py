"""Follows a training recipe, scores its model, and caches the result."""
