# TSM on generated clips of moving shapes, in which only the direction of motion tells the class.
data:
  source: moving_shapes
model:
  name: resnet20
video: {model: tsm, segments: 4, dropout: 0}
pretrain: {epochs: 4, lr: 0.02, clip: 20}
search:
  methods: [hypernet]
  budgets: [macs=50%]
  steps: 100
  batch_size: 8
  recalibrate: 5
retrain: {epochs: 2}
