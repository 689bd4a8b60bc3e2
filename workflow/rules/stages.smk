# The five stages. Each is a torchrun job.


rule pretrain:
    input:
        inputs_of("pretrain"),
        ancient(str(CHECKED)),
    output:
        "{variant}/pretrain/.done-{key}",
    log:
        "{variant}/logs/pretrain-{key}.log",
        "{variant}/logs/pretrain-{key}.stderr",
    benchmark:
        "{variant}/logs/pretrain-{key}.benchmark.tsv"
    threads: need("pretrain", "threads")
    resources:
        **resources_of("pretrain"),
    params:
        settings=settings_of("pretrain"),
    shell:
        torchrun("pretrain")


rule search:
    input:
        inputs_of("search"),
        ancient(str(CHECKED)),
    output:
        "{variant}/search/.done-{key}",
    log:
        "{variant}/logs/search-{key}.log",
        "{variant}/logs/search-{key}.stderr",
    benchmark:
        "{variant}/logs/search-{key}.benchmark.tsv"
    threads: need("search", "threads")
    resources:
        **resources_of("search"),
    params:
        settings=settings_of("search"),
    shell:
        torchrun("search")


rule export:
    input:
        inputs_of("export"),
        ancient(str(CHECKED)),
    output:
        "{variant}/export/.done-{key}",
    log:
        "{variant}/logs/export-{key}.log",
        "{variant}/logs/export-{key}.stderr",
    benchmark:
        "{variant}/logs/export-{key}.benchmark.tsv"
    threads: need("export", "threads")
    resources:
        **resources_of("export"),
    params:
        settings=settings_of("export"),
    shell:
        torchrun("export")


rule retrain:
    input:
        inputs_of("retrain"),
        ancient(str(CHECKED)),
    output:
        "{variant}/retrain/.done-{key}",
    log:
        "{variant}/logs/retrain-{key}.log",
        "{variant}/logs/retrain-{key}.stderr",
    benchmark:
        "{variant}/logs/retrain-{key}.benchmark.tsv"
    threads: need("retrain", "threads")
    resources:
        **resources_of("retrain"),
    params:
        settings=settings_of("retrain"),
    shell:
        torchrun("retrain")


rule evaluate:
    input:
        inputs_of("evaluate"),
        ancient(str(CHECKED)),
    output:
        "{variant}/evaluate/.done-{key}",
    log:
        "{variant}/logs/evaluate-{key}.log",
        "{variant}/logs/evaluate-{key}.stderr",
    benchmark:
        "{variant}/logs/evaluate-{key}.benchmark.tsv"
    threads: need("evaluate", "threads")
    resources:
        **resources_of("evaluate"),
    params:
        settings=settings_of("evaluate"),
    shell:
        torchrun("evaluate")
