"""Importing this package fills the registry."""

from jaxcov.importers.onnx.converters import (  # noqa: F401
    assignment,
    attention,
    elements,
    indexing,
    products,
    recurrent,
    resizing,
    shapes,
    statistics,
    windows,
)
