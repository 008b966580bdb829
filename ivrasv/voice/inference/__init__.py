"""Runs small ONNX models with NumPy and the integer convolution kernel."""
