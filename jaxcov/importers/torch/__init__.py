"""Imports PyTorch modules by way of ONNX."""
