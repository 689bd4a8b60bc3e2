# Four clients with different mixes of digits, each given a network of its own. A few minutes on two cores.
data:
  source: digits
model:
  name: convnet
federated: {clients: 4, partition: dirichlet, alpha: 0.5, shared_budget: macs=80%, retrain: device}
# A client's 35 or so validation images are too few to choose an epoch by.
pretrain: {epochs: 20, label_smoothing: 0.1, keep: last}
search:
  methods:
    - hypernet
    - {name: hypernet, label: shared, per_device: false}
  budgets: [macs=50%]
  steps: 200
retrain: {epochs: 8, keep: last}
launch: {threads: 1}  # the jobs are tiny, so two run side by side
