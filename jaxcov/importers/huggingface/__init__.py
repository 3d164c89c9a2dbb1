"""Models of the transformers library, with their tokenizers and processors."""
