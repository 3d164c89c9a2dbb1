"""Keras files, read with h5py alone."""
