"""One short run of each family, pinned by its weights and summary.

    python tests/pins.py [FAMILY ...]             compare with pins.json, in forked processes
    python tests/pins.py --record [FAMILY ...]    write pins.json anew, through the command

A change that moves a pin must raise its stage's revision. Bits differ between processors, so the pins
hold only on the kind of machine that recorded them.
"""

import hashlib
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from commands import command, unmanaged

PINS = Path(__file__).with_suffix(".json")
_COMMON = "launch: {threads: 1}\nengine: {device: cpu, precision: fp32}\n"
FAMILIES = {
    "channels": """
data: {source: digits, limit: 256}
pretrain: {epochs: 3, lr: 0.05}
search: {methods: [hypernet, {name: cotrain, start_epoch: 1}], steps: 12, batch_size: 16, recalibrate: 3}
retrain: {epochs: 2, control: true}
""",
    "federated": """
extends: demo_federated
data: {limit: 320}
federated: {clients: 3, retrain: adaptive, device_budgets: {device1: macs=30%}}
pretrain: {epochs: 3}
search: {methods: [hypernet], steps: 10, recalibrate: 3}
retrain: {epochs: 3}
""",
    "darts": """
extends: demo_darts
data: {limit: 128}
model: {space: {width: 4, depth: 3}}
pretrain: {epochs: 2}
search: {supernet_width: 2, recalibrate: 2}
retrain: {epochs: 1}
""",
    "oneshot": """
extends: demo_oneshot
data: {limit: 256}
pretrain: {epochs: 2}
search: {methods: [oneshot], queries: 4, recalibrate: 2}
retrain: {epochs: 2}
""",
    "slimmable": """
extends: demo_slimmable
data: {limit: 256}
slimmable: {widths: [0.5]}
pretrain: {epochs: 2}
retrain: {epochs: 2}
""",
    "video": """
extends: demo_video
data: {limit: 32, image_size: 16}
pretrain: {epochs: 2, batch_size: 8}
search: {steps: 6, recalibrate: 2}
retrain: {epochs: 1, batch_size: 8}
""",
}
_FIGURES = ("method", "budget", "member", "top1", "top5", "val_top1", "examples", "macs", "params")


def machine():
    processor = torch.cpu.get_capabilities()["cpu_name"]
    return f"torch {torch.__version__} on {processor} with {torch.backends.cpu.get_cpu_capability()}"


def measure(family, folder, forked=False):
    (folder / "pin.yaml").write_text(_COMMON + FAMILIES[family])
    if forked:
        unmanaged("pin.yaml", cwd=folder)
    else:
        command("hyperprune", "run", "pin.yaml", "--cores", 1, cwd=folder)
    run = folder / "results/pin"
    weights = {
        str(path.parent.relative_to(run)): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        for path in sorted(run.glob("seed0/**/model.safetensors"))
    }
    rows = json.loads((run / "summary.json").read_text())["rows"]
    return weights | {f"row {i}": " ".join(str(row[name]) for name in _FIGURES) for i, row in enumerate(rows)}


def main(words):
    record, pins = "--record" in words, json.loads(PINS.read_text()) if PINS.exists() else {}
    moved = False
    for family in [word for word in words if word != "--record"] or FAMILIES:
        with TemporaryDirectory() as folder:
            found = measure(family, Path(folder), forked=not record)
        if record:
            pins |= {"machine": machine(), family: found}
            PINS.write_text(json.dumps(pins, indent=1) + "\n")
        differences = sorted({name for name, _ in found.items() ^ pins[family].items()})
        print(f"{family}: {', '.join(differences) or 'as pinned'}", flush=True)
        moved |= bool(differences)
    return moved


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
