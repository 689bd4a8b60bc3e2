# scikit-learn's 8×8 digits: no download, and about three minutes on two cores.
data:
  source: digits
# 144 validation images are too few to choose an epoch by.
pretrain: {epochs: 15, lr: 0.05, label_smoothing: 0.1, keep: last}
search:
  methods: [hypernet, {name: magnitude, skip: [speedup=1.5x]}]
  budgets: [macs=50%, speedup=1.5x]
  steps: 120
retrain: {epochs: 6, keep: last}
launch: {threads: 1}  # the jobs are tiny, so two run side by side
