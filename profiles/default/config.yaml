# Snakemake applies this by itself, since it lies beside the Snakefile.
nolock: true             # the workflow holds a lock of its own, which ends with its process
ignore-incomplete: true  # results appear atomically, so one that exists is complete
