"""Score, weigh and time the files that a run says to ship, with none of hyperprune's code.

    python benchmarks/shipped.py results/flowers photos/test
    python benchmarks/shipped.py results/peers/resnet56 results/peers/cifar10.npz

The data has one folder for each class, or is an .npz with `x_test` and `y_test` at the size of the model.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from PIL import Image, ImageOps
from tabulate import tabulate


def opened(file: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def examples(source: Path, card: dict) -> tuple[np.ndarray, np.ndarray]:
    """Bytes, N×H×W×C, and their classes."""
    if source.is_file():
        with np.load(source) as arrays:
            return arrays["x_test"], arrays["y_test"].ravel()
    (height, width, _), (rows, columns) = card["preprocess"]["stored"], card["preprocess"]["crop"]
    method = Image.Resampling[card["preprocess"]["framing"]["interpolation"].upper()]
    top, left, paths = (height - rows) // 2, (width - columns) // 2, sorted(source.glob("*/*"))
    covers = (ImageOps.fit(Image.open(path).convert("RGB"), (width, height), method) for path in paths)
    crops = (each.crop((left, top, left + columns, top + rows)) for each in covers)
    pictures = [each.resize(card["input_shape"][:0:-1], Image.Resampling.BILINEAR) for each in crops]
    return np.stack(pictures), np.array([card["classes"].index(path.parent.name) for path in paths])


def feed(picture: np.ndarray) -> dict[str, np.ndarray]:
    return {"input": np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32) / 255}


def top1(file: Path, pictures: np.ndarray, labels: np.ndarray) -> float:
    session = opened(file)
    return 100 * np.mean([session.run(None, feed(each))[0].argmax() for each in pictures] == labels)


def milliseconds(files: list[Path], picture: np.ndarray, rounds: int = 60) -> list[float]:
    """The median processor time of a call, from bursts of five that take turns."""
    sessions, inputs, times = list(map(opened, files)), feed(picture), [[] for _ in files]
    for _ in range(rounds):
        for session, own in zip(sessions, times, strict=True):
            for _ in range(5):
                start = time.thread_time()
                session.run(None, inputs)
                own.append(1000 * (time.thread_time() - start))
    return list(map(statistics.median, times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("others", type=Path, nargs="*", help="further ONNX files for the same inputs")
    args = parser.parse_args()
    rows = json.loads((args.run / "summary.json").read_text())["rows"]
    files = [args.run / row["onnx"] for row in rows] + args.others
    pictures, labels = examples(args.data, json.loads((files[0].parent / "model.json").read_text()))
    times = milliseconds(files, pictures[0])
    lines = [
        [
            f"{row['method']} {row['budget'] or ''} seed {row['seed']}" if row else file,
            *(top1(file, pictures, labels), row.get("score"), times[0] / ms, row.get("speedup")),
            *(ms, file.stat().st_size / 1e6),
        ]
        for row, file, ms in zip(rows + [{}] * len(args.others), files, times, strict=True)
    ]
    head = ["File", "Top-1", "In the summary", "Speed-up", "In the summary", "ms", "MB"]
    print(tabulate(lines, head, "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
