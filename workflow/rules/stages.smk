# A variant's stages. Each is a torchrun job, which writes its own log and draws its progress on standard output.


rule pretrain:
    input:
        inputs_of("pretrain"),
    output:
        stamp_of("pretrain"),
    log:
        log_of("pretrain", "log"),
        stderr=log_of("pretrain", "stderr"),
    benchmark:
        log_of("pretrain", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("pretrain", "threads")
    resources:
        **resources_of("pretrain"),
    params:
        settings=settings_of("pretrain"),
        command=command_of("pretrain"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule search:
    input:
        inputs_of("search"),
    output:
        stamp_of("search"),
    log:
        log_of("search", "log"),
        stderr=log_of("search", "stderr"),
    benchmark:
        log_of("search", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("search", "threads")
    resources:
        **resources_of("search"),
    params:
        settings=settings_of("search"),
        command=command_of("search"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule export:
    input:
        inputs_of("export"),
    output:
        stamp_of("export"),
    log:
        log_of("export", "log"),
        stderr=log_of("export", "stderr"),
    benchmark:
        log_of("export", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("export", "threads")
    resources:
        **resources_of("export"),
    params:
        settings=settings_of("export"),
        command=command_of("export"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule retrain:
    input:
        inputs_of("retrain"),
    output:
        stamp_of("retrain"),
    log:
        log_of("retrain", "log"),
        stderr=log_of("retrain", "stderr"),
    benchmark:
        log_of("retrain", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("retrain", "threads")
    resources:
        **resources_of("retrain"),
    params:
        settings=settings_of("retrain"),
        command=command_of("retrain"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule personalise:
    input:
        inputs_of("personalise"),
    output:
        stamp_of("personalise"),
    log:
        log_of("personalise", "log"),
        stderr=log_of("personalise", "stderr"),
    benchmark:
        log_of("personalise", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("personalise", "threads")
    resources:
        **resources_of("personalise"),
    params:
        settings=settings_of("personalise"),
        command=command_of("personalise"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule quantise:
    input:
        inputs_of("quantise"),
    output:
        stamp_of("quantise"),
    log:
        log_of("quantise", "log"),
        stderr=log_of("quantise", "stderr"),
    benchmark:
        log_of("quantise", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("quantise", "threads")
    resources:
        **resources_of("quantise"),
    params:
        settings=settings_of("quantise"),
        command=command_of("quantise"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


rule evaluate:
    input:
        inputs_of("evaluate"),
    output:
        stamp_of("evaluate"),
    log:
        log_of("evaluate", "log"),
        stderr=log_of("evaluate", "stderr"),
    benchmark:
        log_of("evaluate", "benchmark.tsv")
    conda:
        "../envs/tools.yaml"
    threads: need("evaluate", "threads")
    resources:
        **resources_of("evaluate"),
    params:
        settings=settings_of("evaluate"),
        command=command_of("evaluate"),
    shell:
        "exec 2> {log.stderr:q}; {params.command}"


# The files that other rules may depend on. Each appears together with its result's stamp.
rule result:
    input:
        stamp_beside,
    output:
        update(RUN.path("{result}/{file}")),
    wildcard_constraints:
        result=RUN.results,
        file=rf"{MODEL_FILE}|(structure|metrics)\.json",
    localrule: True
