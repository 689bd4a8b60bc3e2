# The summary and the report, after all other stages.


rule report:
    input:
        inputs_of("report"),
    output:
        RUN.path(RUN.report.stamp),
        update(RUN.path("summary.json")),
        update(report(RUN.path("summary.csv"), "../report/summary.rst", RUN.config.name)),
        update(report(RUN.path("report.html"), "../report/report.rst", RUN.config.name)),
    log:
        RUN.path(RUN.report.log),
    localrule: True
    conda:
        "../envs/tools.yaml"
    threads: 1
    params:
        command=command_of("report"),
    shell:
        "exec 2> >(tee {log:q} >&2); {params.command}"


# The files of the recommended network, which other rules may depend on.
rule best:
    input:
        lambda wildcards: stamps_of(RUN.report, [RUN.report.folder]),
    output:
        update(RUN.path("best/{file}")),
    wildcard_constraints:
        file=MODEL_FILE,
    localrule: True
