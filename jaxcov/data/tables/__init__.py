"""Delimited text files: finding the table, its columns and its numbers."""
