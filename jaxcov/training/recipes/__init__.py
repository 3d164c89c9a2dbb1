"""Seeded recipes that train the recurrent subjects, and their cache."""
