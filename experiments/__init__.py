"""Benchmarks and other drivers that are not part of the library."""
