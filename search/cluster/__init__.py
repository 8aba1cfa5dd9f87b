"""A Ray cluster's nodes, and where trials go."""
