# The checks before the five stages.


rule prepare:
    input:
        inputs_of("prepare"),
    output:
        str(RUN.prepare.stamp),
        touch(str(CHECKED)),
    log:
        f"logs/prepare-{RUN.prepare.key}.log",
    benchmark:
        f"logs/prepare-{RUN.prepare.key}.benchmark.tsv"
    retries: 0  # bad input stays bad
    threads: need("prepare", "threads")
    resources:
        **resources_of("prepare"),
    shell:
        "{EXEC} {PYTHON:q} -m hyperprune.stages prepare {threads} {log:q}"
