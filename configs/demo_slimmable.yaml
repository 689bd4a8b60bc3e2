# SimCLR on digits without their labels, at four widths at once; then a linear probe of each.
data:
  source: digits
model:
  name: convnet
slimmable: {widths: [1, 0.75, 0.5, 0.25], slow_start: 0.25}
pretrain: {task: simclr, epochs: 40, batch_size: 128}
contrastive: {temperature: 0.2, hidden: 256, min_area: 0.6, jitter: [0.4, 0.4, 0, 0]}
search: {methods: []}
retrain: {mode: probe, epochs: 30, lr: 0.1}
launch: {threads: 1}  # the jobs are tiny, so two run side by side
