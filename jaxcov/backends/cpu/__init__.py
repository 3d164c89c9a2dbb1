"""Rewrites of a graph for speed, which change no result beyond rounding."""
