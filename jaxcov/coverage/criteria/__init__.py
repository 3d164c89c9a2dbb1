"""The criteria that read neuron values."""
