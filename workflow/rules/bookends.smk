# The checks before the five stages, and the report after them.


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


rule report:
    input:
        inputs_of("report"),
        ancient(str(CHECKED)),
    output:
        str(RUN.report.stamp),
    log:
        f"logs/report-{RUN.report.key}.log",
    localrule: True
    threads: 1
    shell:
        "{EXEC} {PYTHON:q} -m hyperprune.stages.report . 2> >(tee {log:q} >&2)"
