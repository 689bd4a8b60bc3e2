# TSM on UCF-101, from Kinetics weights with partial BatchNorm (Lin, Gan and Han, ICCV 2019). For a GPU.
# Give data.source=LIST or FOLDER, and model.weights=CHECKPOINT in place of the ImageNet weights here.
data: {source: ucf101, augment: [crop, flip], workers: 8}
model: {name: resnet50, weights: pretrained}
video: {model: tsm, segments: 8, dropout: 0.8, partial_bn: true, clips: 2, crops: 3, full_resolution: true}
pretrain: &sgd
  epochs: 25
  batch_size: 64
  optimizer: sgd
  lr: 0.001
  weight_decay: 5e-4
  nesterov: false
  clip: 20
  schedule: step
  milestones: [0.4, 0.8]
  warmup_epochs: 0
retrain: *sgd
