# SlimCLR-MoCo v2 (arXiv:2209.15525): ResNet-50 for 200 epochs, then the paper's probe. For 8 GPUs.
# Give data.source=FOLDER, which holds train/ and val/.
data: {source: imagenet, image_size: 224, validation: 0.01, augment: [crop, flip], min_area: 0.08, workers: 8}
model:
  name: resnet50
slimmable: {widths: [1, 0.75, 0.5, 0.25]}
pretrain: {task: mocov2, epochs: 200, batch_size: 1024, lr: 0.2, weight_decay: 1e-4, warmup_epochs: 10, nesterov: false}
search: {methods: []}
# The paper's rate of 60 is for raw features. Ours are standardised, so the default serves.
retrain: {mode: probe, epochs: 100, batch_size: 1024, schedule: step, milestones: [0.6, 0.8], warmup_epochs: 0, nesterov: false}
probe: {augment: true}
launch: {processes: 8, memory_mb: 16000}
