"""The one place that knows a CPU from an accelerator."""
