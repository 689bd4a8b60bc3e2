# Ten clients with skewed labels: device-wise networks beside the three baselines, at equal training steps.
extends: fashion_mnist
data: {limit: 20000}  # sized for two cores; null uses all 57,000
federated: {clients: 10, partition: dirichlet, alpha: 0.5, shared_budget: macs=80%}
pretrain: {epochs: 6}
search:
  methods:
    - hypernet
    - {name: hypernet, label: shared, per_device: false}
    - nested
  steps: 200
retrain: {epochs: 3, control: true}
launch: {threads: 1}  # a client's batch is too small to keep two cores busy
