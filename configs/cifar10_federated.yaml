# The setting of Gao et al. (CVPR 2024): ten clients, co-trained gates and adaptive retraining. For a GPU.
data:
  source: cifar10
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2023, 0.1994, 0.2010]
model: {name: resnet56, norm: group}
federated:
  clients: 10
  partition: dirichlet
  alpha: 0.5
  local_steps: 5
  shared_budget: macs=80%
  retrain: adaptive
pretrain: {epochs: 200, batch_size: 256, lr: 0.1, weight_decay: 1e-4, schedule: step, warmup_epochs: 0}
search:
  methods:
    - cotrain
    - {name: cotrain, label: shared, per_device: false}
    - nested
  budgets: [macs=50%]
  batch_size: 256
  start_epoch: 20
  hyper_interval: 5
  hyper_steps: 1
retrain:
  epochs: 205
  batch_size: 256
  lr: 0.125
  weight_decay: 1e-4
  warmup_epochs: 5
  distill: {alpha: 0}
  control: true
