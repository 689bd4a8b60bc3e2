# SlimCLR's supervised baseline: all widths learn from the labels, through one classifier.
# Give data.source=FOLDER, which holds train/ and val/.
extends: imagenet_slimmable
pretrain: {task: supervised, epochs: 100, batch_size: 512, warmup_epochs: 5}
retrain: {mode: finetune, epochs: 0}
