"""Translates ONNX graphs into channels-last layers."""
