# Prune Yerlan Idelbayev's trained CIFAR-10 ResNets. Add model.weights=FILE, and model.name for a deeper one.
# They saw all 50,000 training images, so validation accuracy is inflated and cannot choose an epoch.
data:
  source: cifar10
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  validation: 0.02
pretrain: {epochs: 0}
retrain: {keep: last}
