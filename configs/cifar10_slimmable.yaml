# SlimCLR with a 5M-MAC backbone, sized for a CPU. With `pretrain.epochs=0` it probes a random one.
data:
  source: cifar10
  validation: 0.04
model:
  name: tinynet
slimmable: {widths: [1, 0.75, 0.5, 0.25]}
pretrain: {task: simclr, epochs: 5, batch_size: 128, lr: 0.1}
contrastive: {temperature: 0.2, hidden: 256, jitter: [0.4, 0.4, 0.4, 0.1], knn_examples: 4000}
search: {methods: []}
retrain: {mode: probe, epochs: 10, batch_size: 256}
