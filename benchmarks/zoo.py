"""Halve every group of each torchvision and timm family; check, store and load it; let Torch-Pruning try.

python benchmarks/zoo.py                  # whatever results/zoo.json still lacks, then the tables
python benchmarks/zoo.py timm:resnet18    # these models, again
python benchmarks/zoo.py --depth [MODEL]  # the same with half of the residual branches removed too
python benchmarks/zoo.py timing           # only the time that tracing takes
python benchmarks/zoo.py table            # only the tables
"""

import argparse
import copy
import json
import signal
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hyperprune.structure as structure
from hyperprune.errors import gist
from hyperprune.files import write_json
from hyperprune.runtimes.onnx_file import to_onnx
from hyperprune.store.folder import apply, save_bare

RESULTS = Path(__file__).parent / "results" / "zoo.json"
TOLERANCE = 1e-4
RIVAL_SECONDS = 60  # of CPU time for each attempt

# One small member of each family. A number after @ is the image size, where 64 does not suit.
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3@299
    maxvit_t@224 mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18
    resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32@224 wide_resnet50_2
"""
TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_768_32 convnext_atto
    convnextv2_atto cspresnet50 davit_tiny deit_tiny_distilled_patch16_224 densenet121 dla34 dpn68
    edgenext_xx_small efficientformer_l1@224 efficientnet_lite0 efficientvit_b0 eva02_tiny_patch14_224@56
    fasternet_t0 fastvit_t8 focalnet_tiny_srf ghostnet_100 hgnetv2_b0 hrnet_w18_small inception_next_atto
    inception_v4@96 legacy_xception levit_128s@224 mambaout_femto mixer_s32_224 mixnet_s mobilenetv3_small_100
    mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_resnet26 pit_ti_224 poolformer_s12 pvt_v2_b0
    regnety_002 repvgg_a0 repvit_m0_9 res2net50_26w_4s resnest14d resnet18 resnetv2_50 rexnet_100 selecsls42
    seresnet18 skresnet18 starnet_s050 swin_tiny_patch4_window7_224@224 tiny_vit_5m_224 tresnet_m
    twins_pcpvt_small vit_tiny_patch16_224 ese_vovnet19b_dw xcit_nano_12_p16_224
"""
MODELS = [f"torchvision:{name}" for name in TORCHVISION.split()] + [f"timm:{name}" for name in TIMM.split()]
CLASSES = 37  # no hidden layer has this width, so it identifies the classifiers


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, Tensor]:
    """The model and four images. Default weights hide wrong cuts, so all are drawn afresh."""
    library, _, member = name.partition(":")
    member, _, given = member.partition("@")
    size = int(given or 64)
    torch.manual_seed(0)
    if library == "torchvision":
        quick = {"init_weights": False} if member in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(member, num_classes=CLASSES, **quick)
    else:
        fixed = getattr(timm.get_pretrained_cfg(member), "fixed_input_size", False)
        model = timm.create_model(member, num_classes=CLASSES, **({"img_size": size} if fixed else {}))
    for path, parameter in model.named_parameters():
        if path.endswith("weight") and parameter.ndim > 1:
            parameter.normal_(
                0, (parameter.ndim / 2 / parameter[0].numel()) ** 0.5
            )  # gain 2 for convolutions
        elif parameter.numel() == max(parameter.shape, default=1) and not path.endswith("bias"):
            parameter.uniform_(0.5, 1.0)  # scales of norms and of residual branches
        else:
            parameter.normal_(0, 0.1)
    return model.eval(), torch.randn(4, 3, size, size)


@torch.no_grad()
def calibrate(model: nn.Module, forward: Callable[[Tensor], Any], images: Tensor) -> None:
    """Give each BatchNorm the statistics of what it really sees, so that signals neither die nor explode."""
    norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum, norm.training = 1.0, True
    forward(images)
    for norm in norms:
        norm.momentum, norm.training = 0.1, False
        if norm.running_var is not None:
            norm.running_var.add_(0.01)  # a few images leave some variances near zero


def counted_macs(model: nn.Module, images: Tensor) -> int:
    """By PyTorch's counter. With gradients on and the math kernel, no attention is fused out of its sight."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.eval()(images[:1])
    return counter.get_total_flops() // 2


def trains(model: nn.Module, images: Tensor) -> bool:
    outputs = model.train()(images[:2])
    heads = [outputs] if isinstance(outputs, Tensor) else [head for head in outputs if head is not None]
    sum(nn.functional.cross_entropy(head, torch.arange(2)) for head in heads).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    return all(g.isfinite().all() for g in gradients) and any(g.any() for g in gradients)


@torch.no_grad()
def gap(expected: Tensor, model: nn.Module, images: Tensor) -> float:
    return ((model(images) - expected).abs().max() / expected.abs().max().clamp_min(1)).item()


def stored_gap(smaller: nn.Module, cut: structure.Cut, dense: nn.Module, images: Tensor) -> float:
    """Between the cut network and what its folder gives back."""
    with TemporaryDirectory() as folder, torch.no_grad():
        save_bare(smaller, cut, Path(folder))
        return gap(smaller.eval()(images), apply(folder, dense).eval(), images)


def dead_work(file: bytes) -> list[str]:
    """The nodes of an ONNX file that lead nowhere, add zeros, or rectify what was rectified."""
    graph = onnx.load_from_string(file).graph
    makers = {name: node for node in graph.node for name in node.output}
    read = {name for node in graph.node for name in node.input} | {each.name for each in graph.output}
    constants = {each.name: each for each in graph.initializer}
    constants |= {
        n.output[0]: n.attribute[0].t
        for n in graph.node
        if n.op_type in ("Constant", "ConstantOfShape") and n.attribute
    }
    zeros = {
        name
        for name, t in constants.items()
        if t.data_type == t.FLOAT and not onnx.numpy_helper.to_array(t).any()
    }

    def rectified(name: str) -> bool:
        kind = makers[name].op_type if name in makers else None
        return kind == "Relu" or (kind in ("MaxPool", "Identity") and rectified(makers[name].input[0]))

    return [
        node.name
        for node in graph.node
        if read.isdisjoint(node.output)
        or (node.op_type in ("Add", "Mul") and not zeros.isdisjoint(node.input))
        or (node.op_type == "Relu" and rectified(node.input[0]))
    ]


def added_dead_work(smaller: nn.Module, dense: nn.Module, images: Tensor) -> list[str]:
    """Some models have their own, as from a sum that starts at 0."""
    found = dead_work(to_onnx(smaller, images))
    return found and sorted(set(found) - set(dead_work(to_onnx(dense, images))))


def ours(model: nn.Module, images: Tensor, depth: bool = False) -> dict[str, Any]:
    start = time.process_time()
    space = structure.trace(model, images, depth=depth)
    seconds = time.process_time() - start
    branches = {
        "branches": sum(group.branch for group in space.groups),
        "unremovable": Counter(each.reason for each in space.unremovable),
    }
    if depth and not branches["branches"]:
        return branches
    for seed in range(10):  # without the branches that feed a class token, no wrong cut would show
        half = space.sample(keep=0.5, blocks=0.5, seed=seed)
        gated = space.gated(space.gates(half))
        calibrate(space.model, gated, images)
        if not depth or gated(images).std(0).max() > TOLERANCE:
            break
    smaller, cost = space.extract(half), space.cost(half)
    with torch.no_grad():
        expected = space.masked(half)(images)
        scrambled = copy.deepcopy(smaller)
        weight = next(p for p in scrambled.parameters() if p.ndim == 4 and len(p) > 1)
        weight.copy_(weight.roll(1, 0))  # the first convolution's filters, each one place off
    result = {
        "groups": len(space.groups),
        "macs": cost.macs / space.cost().macs,
        "gap": gap(expected, smaller, images),
        "scrambled_gap": gap(expected, scrambled, images),
        "stored_gap": stored_gap(smaller, space.cut(half), model, images),
        "exact_cost": (cost.macs, cost.params, space.cost().macs)
        == (
            counted_macs(smaller, images),
            sum(p.numel() for p in smaller.parameters()),
            counted_macs(model, images),
        ),
        **(branches | {"dead_work": added_dead_work(smaller, model, images)} if depth else {}),
        "trains": trains(smaller, images),
        "idle_parameters": sum(p.numel() for p in smaller.parameters() if p.grad is None),
        "trace_seconds": round(seconds, 2),
    }
    if result["gap"] > TOLERANCE:  # rounding, if float64 closes it
        result["float32_gap"] = result["gap"]
        result["gap"] = space.verify(half, images)
    right = max(result["gap"], result["stored_gap"]) <= TOLERANCE < result["scrambled_gap"]
    return {
        **result,
        "passed": right and result["exact_cost"] and result["trains"] and not result.get("dead_work"),
    }


def rival(model: nn.Module, images: Tensor, hints: bool) -> dict[str, Any]:
    """Torch-Pruning at ratio 0.5, classifiers ignored. With `hints` it drops whole attention heads."""
    import torch_pruning

    dense, model = counted_macs(model, images), copy.deepcopy(model)
    widths = {
        module: getattr(module, "out_features", getattr(module, "out_channels", 0))
        for module in model.modules()
    }
    attention = {m: m.qkv for m in model.modules() if hasattr(m, "num_heads") and getattr(m, "qkv", None)}
    attention |= {m: m for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    heads = {layer: module.num_heads for module, layer in attention.items()}
    options = {
        "num_heads": heads,
        "prune_num_heads": True,
        "prune_head_dims": False,
        "head_pruning_ratio": 0.5,
    }
    pruner = torch_pruning.pruner.BasePruner(
        model,
        images[:1],
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=0.5,
        ignored_layers=[module for module, width in widths.items() if width == CLASSES],
        **(options if hints else {}),
    )
    pruner.step()
    for module, layer in attention.items() if hints else ():
        module.num_heads = pruner.num_heads[layer]
        if hasattr(module, "attn_dim"):
            module.attn_dim = layer.out_features // 3
    if isinstance(model, torchvision.models.VisionTransformer):  # its forward reads this
        model.hidden_dim = model.conv_proj.out_channels
    if model(images).shape != (len(images), CLASSES):
        raise ValueError("the output changed its shape")
    result = {"macs": counted_macs(model, images) / dense, "hints": hints}
    return {**result, "trains": "error" not in attempt(lambda: {"trains": trains(model, images)})}


def attempt(work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return work()
    except Exception as error:
        return {"error": gist(error)}


def measure_rival(model: nn.Module, images: Tensor) -> dict[str, Any]:
    """Without hints and, on a model with attention, with them. The smaller result counts."""

    def give_up(*_: Any) -> None:
        raise TimeoutError(f"still running after {RIVAL_SECONDS} s")

    signal.signal(signal.SIGVTALRM, give_up)
    results = []
    for hints in (False, True):
        signal.setitimer(signal.ITIMER_VIRTUAL, RIVAL_SECONDS)
        results.append(attempt(lambda hints=hints: rival(model, images, hints)))
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        hung = results[-1].get("error", "").startswith("TimeoutError")
        if hung or not any(hasattr(module, "num_heads") for module in model.modules()):
            break
    return min(results, key=lambda result: result.get("macs", 2))


def timing() -> dict[str, Any]:
    """CPU seconds to trace ResNets of growing depth at 224×224. The median of three."""
    seconds = {}
    for depth in (50, 101, 152):
        model, times = torchvision.models.get_model(f"resnet{depth}"), []
        for _ in range(3):
            start = time.process_time()
            structure.trace(model, torch.rand(1, 3, 224, 224))
            times.append(time.process_time() - start)
        seconds[f"resnet{depth}"] = round(statistics.median(times), 2)
    return seconds


def table(results: dict[str, Any]) -> str:
    rows = {name: results["models"][name] for name in MODELS if name in results["models"]}
    lines = ["| Model | Groups | MACs left | Gap | Scrambled | Torch-Pruning |", "|---|--:|--:|--:|--:|--:|"]
    for name, row in rows.items():
        own, other = row["hyperprune"], row.get("torch_pruning", {"error": "not run"})
        notes = (
            "" if "error" in other else " (hints)" * other["hints"] + " (eval only)" * (not other["trains"])
        )
        theirs = "fails" if "error" in other else f"{other['macs']:.0%}{notes}"
        if "error" in own:
            lines.append(f"| {name} | | {own['error']} | | | {theirs} |")
        else:
            exact = f"{own['gap']:.0e}" + (
                f" ({own['float32_gap']:.0e} in float32)" if "float32_gap" in own else ""
            )
            left = f"{own['macs']:.0%}" + ("" if own["passed"] else " (FAILED)")
            lines.append(
                f"| {name} | {own['groups']} | {left} | {exact} | {own['scrambled_gap']:.0e} | {theirs} |"
            )
    passed = [row["hyperprune"]["macs"] for row in rows.values() if row["hyperprune"].get("passed")]
    both = [
        row
        for row in rows.values()
        if row["hyperprune"].get("passed") and "macs" in row.get("torch_pruning", {})
    ]
    if passed:
        lines += [
            "",
            f"hyperprune passes {len(passed)} of {len(rows)}. MACs left: {statistics.mean(passed):.1%}.",
        ]
    if both:
        own, other = (
            statistics.mean(row[tool]["macs"] for row in both) for tool in ("hyperprune", "torch_pruning")
        )
        lines.append(f"Torch-Pruning's result runs on {len(both)} of those: {other:.1%} against {own:.1%}.")
    return "\n".join([*lines, f"Seconds to trace: {results.get('timing')}"])


def depth_table(rows: dict[str, Any]) -> str:
    lines = ["| Model | Branches | MACs left | Gap | Branches that stay |", "|---|--:|--:|--:|---|"]
    for name, row in rows.items():
        if "error" in row:
            lines.append(f"| {name} | | {row['error']} | | |")
        elif row["branches"]:
            left = f"{row['macs']:.0%}" + ("" if row["passed"] else " (FAILED)")
            stay = "; ".join(f"{count}: {reason}" for reason, count in row["unremovable"].items())
            lines.append(f"| {name} | {row['branches']} | {left} | {row['gap']:.0e} | {stay} |")
    none = [name for name, row in rows.items() if row.get("branches") == 0]
    passed = sum(row.get("passed", False) for row in rows.values())
    return "\n".join([*lines, "", f"{passed} of {len(rows) - len(none)} pass. No branch: {', '.join(none)}."])


def measure_depth(names: list[str], results: dict[str, Any], path: Path) -> None:
    rows = results.setdefault("depth", {})
    for name in names or [*(name for name in MODELS if name not in rows), "table"]:
        if name == "table":
            print(depth_table({name: rows[name] for name in MODELS if name in rows}))
        else:
            rows[name] = attempt(lambda name=name: ours(*build(name), depth=True))
            print(name, rows[name], flush=True)
            write_json(path, results, version=1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="models, 'timing' or 'table'")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--no-rival", action="store_true", help="keep Torch-Pruning's stored results")
    parser.add_argument("--depth", action="store_true", help="remove residual branches too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {"models": {}}
    if arguments.depth:
        return measure_depth(arguments.names, results, arguments.results)
    missing = [name for name in ("timing", *MODELS) if name not in results and name not in results["models"]]
    for name in arguments.names or [*missing, "table"]:
        if name == "table":
            print(table(results))
            continue
        if name == "timing":
            results["timing"] = row = timing()
        else:
            model, images = build(name)
            row = results["models"].setdefault(name, {})
            row["hyperprune"] = attempt(lambda model=model, images=images: ours(model, images))
            if not arguments.no_rival:
                row["torch_pruning"] = measure_rival(model, images)
        print(name, row, flush=True)
        results["versions"] = {module.__name__: module.__version__ for module in (torch, torchvision, timm)}
        write_json(arguments.results, results, version=1)


if __name__ == "__main__":
    main()
