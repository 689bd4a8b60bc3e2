# SlimCLR-MoCo v3: 300 epochs of LARS, whose rate rises when the narrow widths join, then the paper's probe.
# Give data.source=FOLDER, which holds train/ and val/.
extends: imagenet_slimmable
slimmable: {joined_lr: 3.2}
pretrain: {task: mocov3, epochs: 300, optimizer: lars, lr: 1.2, weight_decay: 1e-6}
retrain: {epochs: 90, schedule: cosine}
probe: {base_lr: 0.1}
