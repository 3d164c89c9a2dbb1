"""ONNX graphs, translated into channels-last layers."""
