"""Architectures that are known by name."""
