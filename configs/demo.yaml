# scikit-learn's 8×8 digits: no download, and about two minutes on two cores.
data:
  source: digits
# 144 validation images are too few to choose an epoch by.
pretrain: {epochs: 25, lr: 0.05, label_smoothing: 0.1, keep: last}
search:
  methods: [hypernet, magnitude]
  budgets: [macs=50%]
  steps: 200
retrain: {epochs: 8, keep: last}
launch: {threads: 1}  # the jobs are tiny, so two run side by side
