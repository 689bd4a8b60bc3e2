# The training schedules of Gao et al. (CVPR 2024), on pooled data and with BatchNorm. For a GPU.
data:
  source: cifar10
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
model:
  name: resnet56
pretrain: {epochs: 200, batch_size: 256, lr: 0.1, weight_decay: 1e-4, schedule: step, warmup_epochs: 0}
search:
  methods:
    - {name: hypernet, steps: 3800}
    - {name: cotrain, start_epoch: 20, hyper_interval: 5, hyper_steps: 1}
    - magnitude
  batch_size: 256
retrain: {epochs: 205, batch_size: 256, lr: 0.125, weight_decay: 1e-4, warmup_epochs: 5, control: true}
