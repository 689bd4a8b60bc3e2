# The programs that jobs call, for `--sdm conda`. Their Python is the one that runs Snakemake, which has hyperprune.
channels: [conda-forge, nodefaults]
dependencies: [coreutils, git, util-linux]
