"""The fuzz engine: a corpus, a scheduler, and one batched step. It knows nothing of images."""
