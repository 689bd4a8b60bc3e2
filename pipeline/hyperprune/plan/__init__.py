"""Jobs, their typed settings and their keys. Imports no torch, so a dry run comes at once."""
