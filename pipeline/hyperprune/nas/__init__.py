"""Architecture search: supernets, samplers and DARTS."""
