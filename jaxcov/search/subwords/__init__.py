"""Changes to the raw text of a model that has a real tokenizer."""
