# pretrain → search → export → retrain → evaluate, for every seed, method and budget.


include: "workflow/rules/common.smk"


workdir: RUN.workdir


rule all:
    default_target: True
    input:
        RUN.targets(),


include: "workflow/rules/bookends.smk"
include: "workflow/rules/stages.smk"


onstart:
    RUN.start()


onsuccess:
    RUN.succeed()


onerror:
    RUN.fail()
