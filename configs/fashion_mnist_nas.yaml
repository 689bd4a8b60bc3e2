# Three searches beside a random draw at the same budget, all trained alike from scratch. Sized for two cores.
data: {source: fashion_mnist, limit: 10000, validation: 0.02, padding: 1}
model:
  name: mobile
  space: {width: 8, stage_widths: [16, 32], stage_depths: [3, 3], head: 128}
pretrain: {epochs: 6, batch_size: 64, lr: 0.1}
search:
  methods: [oneshot, hypernet, {name: darts, epochs: 3, start_epoch: 1, lr: 0.01}, random]
  budgets: [macs=40%]
  queries: 40
  steps: 150
  batch_size: 32
  recalibrate: 5
retrain: {mode: scratch, epochs: 4, batch_size: 64, lr: 0.1}
launch: {threads: 1}
