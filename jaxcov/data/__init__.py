"""Readers, named data sets, and domains of legal inputs."""
