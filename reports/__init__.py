"""Views of a study folder: terminal tables and the MLflow record."""
