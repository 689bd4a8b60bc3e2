"""A finished run as a table, plots and one HTML page. Imports neither torch nor MLflow."""
