# Generated shapes and a small U-Net: no download, and about three minutes on two cores.
task: segmentation
data:
  source: shapes
model: {name: unet, backbone: timm:test_resnet}
pretrain: {epochs: 6}
search:
  budgets: [macs=25%]
  steps: 40
retrain: {epochs: 4}
