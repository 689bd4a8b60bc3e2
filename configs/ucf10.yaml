# A pretrained ResNet-18 on small frames: ten classes of UCF101, or any few hundred clips, on two cores.
# Give data.source=FOLDER, which holds train/ and test/ with a folder of videos for each class.
# Add data.augment=[crop,flip] if a mirror image keeps its class, as in UCF101.
data: {source: videos, image_size: 64}
model: {name: timm:resnet18.a1_in1k, weights: pretrained}
video: {model: tsm, segments: 4}
pretrain: {epochs: 8, batch_size: 16, lr: 0.0015, clip: 20, keep: last}  # few clips validate
search: {methods: [hypernet], budgets: [macs=50%], steps: 100, batch_size: 8, recalibrate: 8}
retrain: {epochs: 4, batch_size: 16, lr: 0.0015, clip: 20, keep: last}
