"""Imports a Flax module by tracing it once with its layers marked, and cutting the trace into a graph."""
