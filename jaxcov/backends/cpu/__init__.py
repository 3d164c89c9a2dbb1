"""Rewrites a graph so that it runs faster on a CPU. No rewrite changes a result beyond rounding."""
