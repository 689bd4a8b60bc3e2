"""The schema, reading it from files, and each job's slice of it. Imports neither torch nor MLflow."""
