# DARTS finds a pair of cells for digits, in a supernet smaller than the network that is then trained.
data:
  source: digits
model:
  name: darts
  space: {width: 12, depth: 3}
pretrain: {epochs: 4, batch_size: 64, lr: 0.05, nesterov: false, clip: 5}
search:
  methods: [darts]
  budgets: [macs=70%]
  supernet_width: 6
  start_epoch: 1
  lr: 0.01  # far above the paper's, as α gets only 30 steps
retrain: {epochs: 15, batch_size: 64, lr: 0.1, clip: 5, label_smoothing: 0.1, drop_path: 0.1, auxiliary: 0.4, keep: last}
