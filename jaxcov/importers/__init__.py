"""Imports the files and modules of other frameworks as graphs, and writes trained weights back to them."""
