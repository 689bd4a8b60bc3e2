# pretrain → search → export → retrain → (quantise) → evaluate, for every seed, method and budget.


include: "workflow/rules/common.smk"


workdir: RUN.workdir


rule all:
    default_target: True
    input:
        RUN.targets(),


include: "workflow/rules/prepare.smk"
include: "workflow/rules/stages.smk"
include: "workflow/rules/report.smk"
