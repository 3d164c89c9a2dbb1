"""Texts, vocabularies, and sequences of many lengths."""
