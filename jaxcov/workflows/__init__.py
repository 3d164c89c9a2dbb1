"""Jobs made of several steps."""
