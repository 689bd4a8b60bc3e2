# SlimCLR-MoCo v2 (arXiv:2209.15525): ResNet-50 for 200 epochs, then the paper's probe. For 8 GPUs.
# Give data.source=FOLDER, which holds train/ and val/.
data:
  source: imagenet
  image_size: 224
  centre_crop: 0.875
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  validation: 0.01
  augment: [crop, flip]
  min_area: 0.08
  workers: 8
model:
  name: resnet50
slimmable: {widths: [1, 0.75, 0.5, 0.25]}
pretrain:
  task: mocov2
  epochs: 200
  batch_size: 1024
  optimizer: sgd
  lr: 0.2
  weight_decay: 1e-4
  decay_biases: true
  warmup_epochs: 10
  nesterov: false
search: {methods: []}
retrain:
  mode: probe
  epochs: 100
  batch_size: 1024
  optimizer: sgd
  weight_decay: 0
  decay_biases: true
  schedule: step
  milestones: [0.6, 0.8]
  warmup_epochs: 0
  nesterov: false
probe: {standardise: false, base_lr: 15, augment: true}  # a rate of 60 at this batch
launch: {processes: 8, memory_mb: 16000}
