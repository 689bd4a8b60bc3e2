# The summary and the report, after the five stages.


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
