"""Batch sizes, precision, sharding and the two loops. No other folder asks what the device is."""
