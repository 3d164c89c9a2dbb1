"""Parts that users write: the decorators, and how a job finds, checks and records them."""
