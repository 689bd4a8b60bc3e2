"""Whether latency budgets hold, and what half of the MACs gains, timed without hyperprune's own clock.

    python benchmarks/latency.py photos/

The search sees 224×224 images from the folder, labelled by the dense network. Each result is exported by
`torch.onnx.export` and timed in a default ONNX Runtime session, on one thread at batch 1.
"""

import argparse
import io
import statistics
import time
import warnings
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn
from torchvision import transforms

import hyperprune

MODELS = {
    "resnet18": lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
    "resnet50": lambda: timm.create_model("resnet50.a1_in1k", pretrained=True),
    "mobilenet_v2": torchvision.models.mobilenet_v2,  # random weights
}
CASES = [*(f"{name}:latency=60%" for name in MODELS), "resnet50:macs=50%"]


def images_from(folder: Path, count: int) -> torch.Tensor:
    normalise = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor(), normalise]
    pictures = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    return torch.stack([pictures[i][0] for i in torch.randperm(len(pictures))[:count].tolist()])


def milliseconds(models: list[nn.Module], image: torch.Tensor) -> list[float]:
    """Each model's median over 10 alternating blocks of 5 calls."""
    import onnxruntime  # after hyperprune, which turns its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = []
    for model in models:
        file = io.BytesIO()
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model.eval(), (image,), file, input_names=["x"], dynamo=False)
        sessions.append(onnxruntime.InferenceSession(file.getvalue(), options))
    times: list[list[float]] = [[] for _ in models]
    for _ in range(10):
        for session, taken in zip(sessions, times, strict=True):
            for _ in range(5):
                start = time.perf_counter()
                session.run(None, {"x": image.numpy()})
                taken.append(1000 * (time.perf_counter() - start))
    return [statistics.median(taken) for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="class folders of photos")
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="MODEL:BUDGET")
    parser.add_argument("--method", default="hypernet")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    torch.manual_seed(0)
    images = images_from(args.folder, 32)
    print("| Model | Budget | MACs kept | Dense ms | Pruned ms | Share | Speed-up |")
    for name, budget in (case.split(":") for case in args.cases):
        dense = MODELS[name]().eval()
        with torch.no_grad():
            batches = [(pair, dense(pair).argmax(1)) for pair in images.split(2)]
        result = hyperprune.prune(dense, batches, budget, args.method, args.steps)
        before, after = milliseconds([dense, result.model], images[:1])
        kept = result.cost.macs / result.dense_cost.macs
        figures = f"{kept:.1%} | {before:.1f} | {after:.1f} | {after / before:.1%} | {before / after:.2f}×"
        print(f"| {name} | `{budget}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
