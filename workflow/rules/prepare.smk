# The checks before all other stages. A sweep may have several, which run in turn.


rule prepare:
    input:
        inputs_of("prepare"),
    output:
        [RUN.path(job.stamp) for job in RUN.prepares],
        touch(RUN.checked),
    log:
        [RUN.path(job.log) for job in RUN.prepares],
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
