"""The gradient engine, with its objectives and update rules."""
