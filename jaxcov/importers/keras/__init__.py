"""Reads Keras files without Keras."""
