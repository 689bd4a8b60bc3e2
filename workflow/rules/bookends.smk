# The checks before the five stages, and the report after them.


rule prepare:
    output:
        str(RUN.prepare.stamp),
        touch(str(CHECKED)),
    log:
        "logs/prepare.log",
    benchmark:
        "logs/prepare.benchmark.tsv"
    retries: 0  # bad input stays bad
    threads: need("prepare", "threads")
    resources:
        **resources_of("prepare"),
    shell:
        "{EXEC} {PYTHON:q} -m hyperprune.stages.prepare {threads} {log:q}"


rule report:
    input:
        RUN.inputs(RUN.report),
        ancient(str(CHECKED)),
    output:
        str(RUN.report.stamp),
    log:
        "logs/report.log",
    localrule: True
    threads: 1
    shell:
        "{EXEC} {PYTHON:q} -m hyperprune.stages.report . 2> >(tee {log:q} >&2)"
