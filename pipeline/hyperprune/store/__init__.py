"""Every stored format that users take away, with its version."""
