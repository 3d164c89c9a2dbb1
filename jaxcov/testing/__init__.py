"""The properties that all built-in parts have, as checks for a part of your own."""

from jaxcov.testing.checks import check

__all__ = ["check"]
