"""The MLflow record and its UI."""
