"""What a model's output means: one class for each kind of output, and how to tell which applies."""
