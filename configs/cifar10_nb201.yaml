# A supernet of NAS-Bench-201's cell (Dong and Yang, ICLR 2020), trained fairly. For a GPU.
data:
  source: cifar10
model:
  name: nb201
pretrain:
  {epochs: 50, batch_size: 128, lr: 0.025, final_lr: 0.001, weight_decay: 1e-4, nesterov: false, clip: 5, warmup_epochs: 0}
search:
  methods: [oneshot, random]
  paths: fair
  budgets: [macs=100%]
  recalibrate: 20
retrain: {mode: scratch, epochs: 200, batch_size: 256, lr: 0.1, warmup_epochs: 0}
