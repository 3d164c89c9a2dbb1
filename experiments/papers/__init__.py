"""What the papers' drivers share: their command line, their sweeps, and their tables."""
