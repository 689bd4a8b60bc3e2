# The schedule of cifar10_long on Fashion-MNIST. For a GPU.
extends: cifar10_long
data:
  source: fashion_mnist
  padding: 2
  mean: null
  std: null
