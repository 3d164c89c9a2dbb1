"""The gradient engine and its parts."""
