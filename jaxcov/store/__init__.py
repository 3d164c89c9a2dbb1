"""The run folder, checkpoints and provenance."""
