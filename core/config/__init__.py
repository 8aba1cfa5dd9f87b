"""The study file's schema: tasks, recipes and the values that a search may try."""
