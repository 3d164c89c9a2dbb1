"""Fine-tuning a model on its own faults."""
