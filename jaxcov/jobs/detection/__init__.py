"""DeepStellar's detector: an adversarial input's trace is less like those of the answer that it gets."""
