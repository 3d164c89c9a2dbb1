"""The optax loop, and the recipes of the recurrent models."""
