"""The Snakefile's helper: what stands, what each job takes, and how it is launched."""
