"""Writes an export in forms that other libraries run."""
