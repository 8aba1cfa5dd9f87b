"""Layers that training leaves as they are, which are computed once and stored once."""
