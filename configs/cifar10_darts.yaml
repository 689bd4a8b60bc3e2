# The schedules of Liu, Simonyan and Yang (ICLR 2019), with their published cells beside the search. For a GPU.
data:
  source: cifar10
  validation: 0.02
model:
  name: darts
pretrain: &sgd
  {epochs: 50, batch_size: 64, lr: 0.025, final_lr: 0.001, weight_decay: 3e-4, nesterov: false, clip: 5, warmup_epochs: 0}
search:
  methods:
    - {name: darts, label: first-order}
    - {name: darts, label: second-order, unrolled: difference}
    - {name: given, label: darts_v2, genotype: darts_v2}
    - random
  budgets: [macs=100%]
  supernet_width: 16
  supernet_depth: 8
retrain: {<<: *sgd, epochs: 600, batch_size: 96, final_lr: 0, auxiliary: 0.4, drop_path: 0.2, cutout: 0.5}
