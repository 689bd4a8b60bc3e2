# TSM on Kinetics-400 (Lin, Gan and Han, ICCV 2019). For 8 GPUs. Give data.source=LIST or FOLDER.
extends: ucf101_tsm
data: {source: kinetics400, validation: 0.02}
video: {recording: none, sampling: dense, dropout: 0.5, partial_bn: false, clips: 10}
pretrain: &sgd {epochs: 50, batch_size: 128, lr: 0.02, weight_decay: 1e-4}
retrain: *sgd
launch: {processes: 8, memory_mb: 16000}
