"""Runs a search on Ray Tune."""
