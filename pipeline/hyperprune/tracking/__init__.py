"""Events, and their delivery to MLflow."""
