"""Encoders, heads and inference."""
