# A supernet of NAS-Bench-Macro's space (Su et al., CVPR 2021), searched in three ways. For a GPU.
data:
  source: cifar10
model:
  name: mobile
pretrain: {epochs: 200, batch_size: 64, lr: 0.1, final_lr: 0.001, nesterov: false, clip: 5, warmup_epochs: 0}
search:
  methods:
    - {name: oneshot, label: evolution}
    - {name: oneshot, label: sng, sampler: sng}
    - hypernet
    - random
  budgets: [macs=50%]
  recalibrate: 20
retrain: {mode: scratch, epochs: 50, batch_size: 256, lr: 0.1, nesterov: false, warmup_epochs: 0}
