"""Many runs of one command over a grid of settings, and their statistics."""
