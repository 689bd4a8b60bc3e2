# A small network from scratch, then half of its MACs. Sized for under 20 minutes on two cores.
data:
  source: fashion_mnist
  validation: 0.05
  padding: 1
model:
  name: convnet
pretrain: {epochs: 7}
retrain: {epochs: 3, control: true}
