"""One short file for each rule: read inputs, put parts together, write outputs."""
