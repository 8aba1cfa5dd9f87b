"""Runs a converted model. It is copied into predictor.py, so it needs only onnxruntime, tokenizers and NumPy."""
