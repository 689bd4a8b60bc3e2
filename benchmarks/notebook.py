"""`hyperprune.prune` alone, on a trained CIFAR-10 ResNet, with its default arguments.

    python benchmarks/notebook.py cifar10.npz cifar10_resnet20.safetensors --seeds 0 1 2

As in peers.py, the first 2,000 test images validate and the other 8,000 test. `prune` gets a plain loader of
the training images, without augmentation, and with `--epochs` the validation images too.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import hyperprune
from hyperprune.models.zoo import IMAGENET, build_network

VALIDATION, BATCH = 2000, 64


def normalised(images: np.ndarray) -> Tensor:
    mean, std = (255 * torch.tensor(each).view(3, 1, 1) for each in IMAGENET)
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous().float().sub_(mean).div_(std)


@torch.no_grad()
def top1(model: nn.Module, examples: TensorDataset) -> float:
    hits = sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(examples, BATCH))
    return 100 * hits / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("npz", type=Path, help="CIFAR-10 as an .npz file")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--model", default="resnet20")
    parser.add_argument("--budget", default="macs=50%")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--epochs", type=int, default=0)
    parser.add_argument("--unlabelled", action="store_true", help="give `prune` no training labels")
    parser.add_argument("--no-test", action="store_true", help="score on the validation images only")
    args = parser.parse_args()
    with np.load(args.npz) as file:
        train, held = (
            [normalised(file[f"x_{split}"]), torch.from_numpy(file[f"y_{split}"])]
            for split in ("train", "test")
        )
    val, test = (TensorDataset(*(x[rows] for x in held)) for rows in np.s_[:VALIDATION, VALIDATION:])
    dense = build_network(args.model, 10, {"channels": 3, "norm": "batch"}).eval()
    dense.load_state_dict({key.removeprefix("module."): x for key, x in load_file(args.weights).items()})
    loader = DataLoader(TensorDataset(*train[: 1 if args.unlabelled else 2]), BATCH, shuffle=True)
    retraining = {"epochs": args.epochs, "val_loader": DataLoader(val, BATCH)} if args.epochs else {}
    for seed in args.seeds:
        start = time.perf_counter()
        result = hyperprune.prune(dense, loader, args.budget, seed=seed, **retraining)
        seconds = time.perf_counter() - start
        splits = {"validation": val} | ({} if args.no_test else {"test": test})
        scores = ", ".join(f"{name} {top1(result.model, each):.2f}" for name, each in splits.items())
        print(f"seed {seed}: {result.cost.macs / 1e6:.1f}M MACs, {scores}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
