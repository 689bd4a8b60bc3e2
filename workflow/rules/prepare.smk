# The checks before all other stages.


rule prepare:
    input:
        inputs_of("prepare"),
    output:
        RUN.path(RUN.prepare.stamp),
        touch(RUN.checked),
    log:
        RUN.path(RUN.prepare.log),
    benchmark:
        RUN.path(RUN.prepare.log.with_suffix(".benchmark.tsv"))
    retries: 0  # bad input stays bad
    conda:
        "../envs/tools.yaml"
    threads: need("prepare", "threads")
    resources:
        **resources_of("prepare"),
    params:
        command=command_of("prepare"),
    shell:
        "{params.command}"
