"""Models that can only be called: functions, scikit-learn estimators, and files in ONNX Runtime."""
