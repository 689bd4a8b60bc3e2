# Generated shapes and a small FCOS: no download, and about three minutes on two cores.
task: detection
data:
  source: shapes
model: {name: fcos, backbone: timm:test_resnet}
pretrain: {epochs: 8}
search:
  budgets: [macs=25%]
  steps: 40
retrain: {epochs: 5}
