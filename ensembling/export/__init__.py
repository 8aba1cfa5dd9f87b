"""Writing, scoring, serving and distilling an export."""
