"""PyTorch modules, imported by way of ONNX."""
