"""Spares a transformer's dense layers the steps that are padding, on any device."""
