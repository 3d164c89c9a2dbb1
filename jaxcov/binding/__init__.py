"""Makes a model ready for a data set: loading both, scaling inputs, and choosing neurons."""
