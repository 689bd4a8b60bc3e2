# ResNet-20 from scratch, then half of its MACs, beside both baselines.
data:
  source: cifar10
pretrain: {epochs: 15}
search:
  methods: [hypernet, magnitude, uniform]
retrain: {epochs: 5, control: true}
