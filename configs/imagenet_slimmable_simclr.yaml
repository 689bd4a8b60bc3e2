# SlimCLR-SimCLR: 100 epochs of LARS, then the paper's probe.
# Give data.source=FOLDER, which holds train/ and val/.
extends: imagenet_slimmable
pretrain: {task: simclr, epochs: 100, optimizer: lars, lr: 2.4, weight_decay: 1e-6}
retrain: {epochs: 90, schedule: cosine, weight_decay: 1e-6}
probe: {base_lr: 0.1}
