# Snakemake applies this by itself, since it lies beside the Snakefile.
nolock: true             # the workflow holds a lock of its own, which ends with its process
ignore-incomplete: true  # results appear atomically, so one that exists is complete
keep-incomplete: true    # and stays, even if its job is killed as it exits
rerun-triggers: [mtime, params, input]  # not the launch line, which may differ between releases
