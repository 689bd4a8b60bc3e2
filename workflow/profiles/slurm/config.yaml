# Each job becomes an sbatch job. What each asks for is in the run's config, under `slurm`: see docs/cluster.md.
executor: slurm
jobs: 100                                    # queued or running at once
cores: 100000                                # no limit; Slurm does the limiting
retries: 3                                   # a job that was pre-empted or ran out of time resumes
keep-going: true                             # one failure does not hold up the other variants
latency-wait: 60                             # a network file system is slow to show a new file
slurm-status-command: squeue                 # sacct hangs where there is no accounting
slurm-init-seconds-before-status-checks: 5
