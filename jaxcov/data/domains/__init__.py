"""How the legal inputs of each kind of data are inferred."""
