"""Trained weights, written back into the form in which the model came."""
