"""Converters for Keras's layers."""
