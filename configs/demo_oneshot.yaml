# One supernet for digits, searched by evolution and by the hypernetwork. Both inherit its weights.
data:
  source: digits
model:
  name: mobile
  space: {width: 16, stage_widths: [24, 48], stage_depths: [3, 3], head: 128}
pretrain: {epochs: 15, lr: 0.05, label_smoothing: 0.1}
search:
  methods: [oneshot, hypernet]
  budgets: [macs=50%]
  queries: 40
  steps: 100
  recalibrate: 5
retrain: {epochs: 8, keep: last}
launch: {threads: 1}  # the jobs are tiny, so two run side by side
