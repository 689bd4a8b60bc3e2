# Busy-Quiet on Something-Something V1 (Huang and Bors, arXiv:2103.15584). For 8 GPUs. Give data.source=LIST.
data: {source: something-v1, validation: 0.02, augment: [crop], workers: 8}  # direction is the label: no flip
model: {name: resnet50, weights: pretrained}
video: {model: busy_quiet, segments: 16, dropout: 0.8, partial_bn: false, clips: 2, crops: 3, full_resolution: true}
pretrain: &sgd
  epochs: 50
  batch_size: 256
  accumulate: 4
  optimizer: sgd
  lr: 0.12
  weight_decay: 8e-4
  nesterov: false
  clip: 20
  label_smoothing: 0.1
  warmup_epochs: 7
retrain: {<<: *sgd, lr: 0.03}
launch: {processes: 8, memory_mb: 16000}
