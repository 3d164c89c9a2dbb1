"""One module for each format of files, folders and Python objects."""
