# Ten clients with skewed labels: dense, shared and device-wise networks, at equal training steps and personalised alike.
extends: fashion_mnist
data: {limit: 15000}  # sized for one core, like the model; null uses all 57,000
model: {name: tinynet}
federated: {clients: 10, partition: dirichlet, alpha: 0.5, shared_budget: macs=80%}
pretrain: {epochs: 5}
search:
  methods:
    - hypernet
    - {name: hypernet, label: shared, per_device: false}
  steps: 200
# As in the paper, without a teacher, which would hold the control row to the shorter training.
retrain: {epochs: 3, control: true, distill: {alpha: 0}}
launch: {threads: 1}  # a client's batch is too small to keep two cores busy
