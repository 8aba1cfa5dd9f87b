"""Runs a converted model with onnxruntime, tokenizers and NumPy alone. It is copied into predictor.py."""
