"""Combiners, on plain arrays."""
